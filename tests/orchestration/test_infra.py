"""The compose file and the AWS template, as far as they can be tried without Docker or AWS."""

import json
import re

import pytest
from packaging.utils import canonicalize_name

from threatscope.pipeline.fingerprints.libraries import DISTRIBUTIONS, find_installed

from projects import command

PASSWORDS = dict.fromkeys(
    ("POSTGRES_PASSWORD", "S3_SECRET", "MLFLOW_PASSWORD", "MLFLOW_SESSION_KEY", "PREFECT_PASSWORD"), "generated"
)


@pytest.fixture
def infra(pytestconfig):
    return pytestconfig.rootpath / "infra"


@pytest.mark.team
def test_compose_has_no_default_password_and_only_the_proxy_listens_beyond_loopback(infra, tmp_path):
    (tmp_path / "none").touch()
    config = ["docker-compose", "--env-file", tmp_path / "none", "--profile", "*", "config", "--format", "json"]
    services = json.loads(command(infra, *config, **PASSWORDS).stdout)["services"]
    assert set(services) == {"postgres", "s3", "mlflow", "prefect", "cpu-worker", "gpu-worker", "proxy"}
    ports = [(name, port) for name, service in services.items() for port in service.get("ports", [])]
    assert {name for name, port in ports if port.get("host_ip") != "127.0.0.1"} == {"proxy"}
    for name in PASSWORDS:
        assert name in command(infra, *config, check=False, **PASSWORDS | {name: ""}).stderr
    assert "4302" in command(infra, "caddy", "adapt", "--config", "Caddyfile", TEAM_HOST="localhost").stdout


def test_the_template_passes_its_linter(infra):
    assert command(infra, "cfn-lint", "aws.yaml").stdout.strip() == ""


def test_the_image_pins_every_library_that_a_worker_compares(infra):
    assert re.search(r"pip install .*--constraint /source/constraints\.txt", (infra / "Dockerfile").read_text())
    assert "!constraints.txt" in (infra / "Dockerfile.dockerignore").read_text().split()
    pinned = re.findall(r"^(\S+)==", (infra.parent / "constraints.txt").read_text(), re.MULTILINE)
    installed = [library.name for library in map(find_installed, DISTRIBUTIONS) if library.metadata_folder]
    assert set(map(canonicalize_name, installed)) <= set(map(canonicalize_name, pinned))
