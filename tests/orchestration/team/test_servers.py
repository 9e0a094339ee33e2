"""Who can reach the team's servers, and where their passwords go."""

import secrets
import socket

import httpx
import psutil
import pytest

from projects import started, wait_for

pytestmark = pytest.mark.team


def test_calls_without_credentials_are_refused(team):
    urls = team.servers.urls
    ports = team.servers.ports
    assert httpx.post(f"{urls['prefect']}/api/deployments/filter").status_code == 401
    assert httpx.get(f"{urls['mlflow']}/api/2.0/mlflow/registered-models/search").status_code == 401
    assert httpx.get(f"{urls['s3']}/threatscope/threatscope-team").status_code == 403
    assert httpx.get(f"http://127.0.0.1:{ports['filer']}/buckets/threatscope/threatscope-team").status_code == 401
    psql = ["psql", "-w", "-h", "127.0.0.1", "-p", ports["postgres"], "-U", "threatscope", "mlflow", "-c", ""]
    assert "password" in team.shell(*psql, check=False).stderr


def test_mlflow_refuses_a_wrong_password_an_old_one_and_a_deleted_account_at_once(team):
    mlflow = team.mlflow

    def status_with(password):
        return httpx.get(f"{mlflow.url}/registered-models/search", auth=("leaver", password), timeout=60).status_code

    def as_administrator(method, path, **fields):
        body = {"username": "leaver", **fields}
        httpx.request(method, f"{mlflow.url}/users/{path}", json=body, **mlflow.options).raise_for_status()

    old_password = secrets.token_hex()
    new_password = secrets.token_hex()
    as_administrator("POST", "create", password=old_password)
    assert status_with(old_password) == 200
    assert status_with("wrong") == 401
    as_administrator("PATCH", "update-password", password=new_password)
    assert status_with(old_password) == 401
    assert status_with(new_password) == 200
    as_administrator("DELETE", "delete")
    assert status_with(new_password) == 401


def test_nothing_listens_beyond_loopback(team):
    pids = set()
    for server in team.servers.running.values():
        pids.add(server.process.pid)
        pids.update(child.pid for child in psutil.Process(server.process.pid).children(recursive=True))
    connections = [connection for connection in psutil.net_connections() if connection.pid in pids]
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}


def test_no_secret_is_in_git_logs_prefect_or_mlflow(team, retraining):
    team.go_back_to(retraining.snapshot)
    assert team.leaked_secrets() == []


def test_only_the_owner_can_read_the_passwords(team):
    for name in ("secrets.json", "team.env"):
        assert (team.servers.folder / name).stat().st_mode & 0o77 == 0


@pytest.mark.long
def test_the_servers_can_be_used_through_the_tls_proxy(team, pytestconfig, tmp_path):
    for port in (4300, 4301, 4302):
        socket.create_server(("127.0.0.1", port)).close()  # They are free, so what answers there is ours.
    settings = {f"{name.upper()}_UPSTREAM": url for name, url in team.servers.urls.items()}
    settings |= {
        "TEAM_HOST": "localhost",
        "TEAM_BIND": "127.0.0.1",
        "XDG_DATA_HOME": str(tmp_path),
        "XDG_CONFIG_HOME": str(tmp_path),
    }
    with started(tmp_path, "caddy", "run", "--config", pytestconfig.rootpath / "infra" / "Caddyfile", **settings):
        wait_for(lambda: "certificate obtained" in (tmp_path / "process.log").read_text())
        authority = str(tmp_path / "caddy" / "pki" / "authorities" / "local" / "root.crt")
        findings = team.check(
            PREFECT_API_URL="https://localhost:4300/api",
            MLFLOW_TRACKING_URI="https://localhost:4301",
            AWS_ENDPOINT_URL="https://localhost:4302",
            **dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"), authority),
        )
    for part in ("remote", "tracking", "prefect"):
        assert findings[part].startswith("ok"), findings[part]
