"""`threatscope team up`: runs PostgreSQL, SeaweedFS for S3, MLflow and Prefect as plain processes on loopback."""

import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import boto3
import httpx
import orjson
import psycopg
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from filelock import FileLock, Timeout

from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.core.files import read_json
from threatscope.orchestration.processes import GuardedProcess
from threatscope.pipeline.dvc import stage_environment

HOST = "127.0.0.1"
USER = "threatscope"  # On every server.
REGION = "us-east-1"
ARTIFACT_BUCKET = "threatscope-mlflow"
START_SECONDS = 180
STOP_SECONDS = 20
PROBE_SECONDS = 0.3
NOBODY_GROUP_ID = 65534
# Each takes the next port. SeaweedFS also takes its own four plus 10,000, for gRPC.
_PORT_NAMES = ("prefect", "mlflow", "s3", "master", "volume", "filer", "postgres")
_SECRET_NAMES = ("postgres", "s3", "s3_signing", "mlflow", "mlflow_session", "prefect")
# MLflow's defaults, but with its cache of checked passwords on. Without that, it hashes the password for every request.
# The server has one process, so changing a password or deleting an account drops its entry at once. A check that is
# under way at that very moment can put the old password back, which is why entries last only seconds.
_MLFLOW_AUTH_SETTINGS = """[mlflow]
default_permission = READ
database_uri = sqlite:///basic_auth.db
auth_cache_ttl_seconds = 10
"""
# What a server's probe raises while the server is still starting.
_NOT_READY_ERRORS = (psycopg.Error, httpx.HTTPError, BotoCoreError, ClientError, ConnectionError)


class _Server(NamedTuple):
    """How to start one server."""

    command: list[object]
    environment: dict[str, str]  # Added to the variables of this process.
    probe: Callable[[], object]  # It raises an error until the server is ready.
    popen_options: dict[str, Any] | None = None


class Servers(ExitStack):
    """The team's four servers, which run for the length of a `with` block.

    `folder` keeps their data, logs and generated passwords between runs. They take seven ports from `first_port` on.
    """

    def __init__(self, folder: Path, first_port: int) -> None:
        super().__init__()
        self.folder = folder.resolve()
        self.ports = {name: first_port + offset for offset, name in enumerate(_PORT_NAMES)}
        self.urls = {name: f"http://{HOST}:{self.ports[name]}" for name in ("prefect", "mlflow", "s3")}
        self.running: dict[str, GuardedProcess] = {}
        self._secrets: dict[str, str] = {}

    def __enter__(self) -> Self:
        try:
            _require_programs()
            self._claim_folder()
            self._require_free_ports()
            self.start("postgres", "s3")
            self._create_databases()
            self.start("mlflow", "prefect")
            exports = [f"export {name}={shlex.quote(value)}\n" for name, value in self.environment.items()]
            self._write_private("team.env", "".join(exports).encode())
        except BaseException:
            self.close()
            raise
        return self

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which a user or a worker reaches the servers."""
        return {
            "AWS_ENDPOINT_URL": self.urls["s3"],
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": self._secrets["s3"],
            "AWS_DEFAULT_REGION": REGION,
            "MLFLOW_TRACKING_URI": self.urls["mlflow"],
            "MLFLOW_TRACKING_USERNAME": USER,
            "MLFLOW_TRACKING_PASSWORD": self._secrets["mlflow"],
            "PREFECT_API_URL": f"{self.urls['prefect']}/api",
            "PREFECT_API_AUTH_STRING": f"{USER}:{self._secrets['prefect']}",
        }

    def start(self, *names: str) -> None:
        """Start some of `postgres`, `s3`, `mlflow` and `prefect` side by side, and wait until each answers."""
        describe = {"postgres": self._postgres, "s3": self._s3, "mlflow": self._mlflow, "prefect": self._prefect}
        servers = {name: describe[name]() for name in names}
        for name, server in servers.items():
            self._spawn(name, server)
        deadline = time.monotonic() + START_SECONDS
        for name, server in servers.items():
            while not self._is_ready(server):
                if time.monotonic() > deadline:
                    raise ThreatscopeError(f"{name} does not answer. See {self.folder / name}.log.")
                time.sleep(PROBE_SECONDS)

    def require_running(self) -> None:
        """Raise an error if a server has stopped."""
        for name, server in self.running.items():
            if server.process.poll() is not None:
                raise ThreatscopeError(f"{name} has stopped. {self.folder / name}.log says why.")

    def _spawn(self, name: str, server: _Server) -> None:
        (self.folder / name).mkdir(mode=0o700, exist_ok=True)
        with (self.folder / f"{name}.log").open("ab") as log:
            self.running[name] = GuardedProcess(
                server.command,
                STOP_SECONDS,
                cwd=self.folder / name,
                env=stage_environment() | server.environment,
                stdout=log,
                stderr=log,
                **(server.popen_options or {}),
            )
        self.callback(self.running[name].end)

    def _is_ready(self, server: _Server) -> bool:
        self.require_running()
        try:
            server.probe()
        except _NOT_READY_ERRORS:
            return False
        return True

    def _claim_folder(self) -> None:
        """Lock the folder, and read its passwords. A new folder gets new ones."""
        secrets_file = self.folder / "secrets.json"
        if not secrets_file.exists():
            if self.folder.is_dir() and any(self.folder.iterdir()):
                raise UsageError(f"{self.folder} holds other files. Give the servers a folder of their own.")
            self.folder.mkdir(mode=0o711, parents=True, exist_ok=True)
            generated = {name: secrets.token_hex(24) for name in _SECRET_NAMES}
            self._write_private(secrets_file.name, orjson.dumps(generated))
        (self.folder / ".gitignore").write_text("*\n")
        self._secrets = read_json(secrets_file)
        try:
            self.enter_context(FileLock(self.folder / "lock", blocking=False))
        except Timeout:
            raise ThreatscopeError(f"The servers of {self.folder} are running already.") from None

    def _require_free_ports(self) -> None:
        for port in self.ports.values():
            try:
                socket.create_server((HOST, port)).close()
            except OSError:
                raise UsageError(f"Port {port} is in use. Give another --port; the next six are taken too.") from None

    def _write_private(self, name: str, content: bytes) -> None:
        (self.folder / name).touch(0o600)
        (self.folder / name).write_bytes(content)

    def _postgres(self) -> _Server:
        home = self.folder / "postgres"
        home.mkdir(mode=0o700, exist_ok=True)
        as_user: dict[str, Any] = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(home, "nobody")
            as_user = {"user": "nobody", "group": NOBODY_GROUP_ID, "extra_groups": []}
        if not (home / "data" / "PG_VERSION").exists():
            self._initialise_postgres(home, as_user)
        command: list[object] = ["postgres", "-D", "data", "-h", HOST, "-p", self.ports["postgres"], "-k", ""]
        return _Server(command, {}, lambda: self._connect_to_postgres().close(), as_user)

    def _initialise_postgres(self, home: Path, as_user: dict[str, Any]) -> None:
        (home / "password").write_text(self._secrets["postgres"])  # The folder is private.
        command = ["initdb", "-D", "data", "-U", USER, "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
        done = subprocess.run(command, cwd=home, capture_output=True, text=True, check=False, **as_user)
        (home / "password").unlink()
        if done.returncode:
            advice = " Under root it runs as nobody, who must be able to reach the folder." if as_user else ""
            raise ThreatscopeError(f"PostgreSQL cannot be set up in {home}: {done.stderr.strip()}{advice}")

    def _connect_to_postgres(self) -> psycopg.Connection[Any]:
        return psycopg.connect(
            host=HOST,
            port=self.ports["postgres"],
            user=USER,
            password=self._secrets["postgres"],
            dbname="postgres",
            autocommit=True,
        )

    def _create_databases(self) -> None:
        with self._connect_to_postgres() as connection:
            for name in ("mlflow", "prefect"):
                with suppress(psycopg.errors.DuplicateDatabase):
                    connection.execute(f"CREATE DATABASE {name}")

    def _database_url(self, driver: str, database: str) -> str:
        """The password is not in the address but in PGPASSWORD, so that no command line or log shows it."""
        return f"postgresql+{driver}://{USER}@{HOST}:{self.ports['postgres']}/{database}"

    def _s3(self) -> _Server:
        options = (
            f"-dir=. -ip={HOST} -ip.bind={HOST} -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0 "
            "-volume.preStopSeconds=0 -filer.localSocket=filer.sock -s3 -s3.port.iceberg=0 -s3.localSocket=s3.sock"
        )
        ports = [f"-{name}.port={self.ports[name]}" for name in ("master", "volume", "filer", "s3")]
        signing_key = self._secrets["s3_signing"]
        environment = {
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": self._secrets["s3"],
            # Without these, SeaweedFS's filer and volumes would hand out the same files with no credentials.
            "WEED_JWT_SIGNING_KEY": signing_key,
            "WEED_JWT_SIGNING_READ_KEY": signing_key,
            "WEED_JWT_FILER_SIGNING_KEY": signing_key,
            "WEED_JWT_FILER_SIGNING_READ_KEY": signing_key,
        }
        return _Server(["weed", "server", *options.split(), *ports], environment, self._write_to_artifact_bucket)

    def _write_to_artifact_bucket(self) -> None:
        """Create MLflow's bucket, and write to it. SeaweedFS answers for a while before it can store anything."""
        client = boto3.client(
            "s3",
            endpoint_url=self.urls["s3"],
            aws_access_key_id=USER,
            aws_secret_access_key=self._secrets["s3"],
            region_name=REGION,
            config=Config(retries={"max_attempts": 0}),
        )
        if ARTIFACT_BUCKET not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
            client.create_bucket(Bucket=ARTIFACT_BUCKET)
        client.put_object(Bucket=ARTIFACT_BUCKET, Key="ready", Body=b"The store can be written.\n" * 100)

    def _mlflow(self) -> _Server:
        command: list[object] = [sys.executable, "-m", "mlflow", "server", "--host", HOST]
        command += ["--port", self.ports["mlflow"], "--workers", 1, "--app-name", "basic-auth"]
        command += ["--backend-store-uri", self._database_url("psycopg", "mlflow")]
        command += ["--artifacts-destination", f"s3://{ARTIFACT_BUCKET}"]
        auth_settings = self.folder / "mlflow-auth.ini"
        auth_settings.write_text(_MLFLOW_AUTH_SETTINGS)
        environment = self.environment | {
            "PGPASSWORD": self._secrets["postgres"],
            "MLFLOW_AUTH_CONFIG_PATH": os.environ.get("MLFLOW_AUTH_CONFIG_PATH", str(auth_settings)),
            "MLFLOW_AUTH_ADMIN_USERNAME": USER,
            "MLFLOW_AUTH_ADMIN_PASSWORD": self._secrets["mlflow"],
            "MLFLOW_FLASK_SERVER_SECRET_KEY": self._secrets["mlflow_session"],
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        return _Server(command, environment, lambda: httpx.get(f"{self.urls['mlflow']}/health").raise_for_status())

    def _prefect(self) -> _Server:
        command: list[object] = [sys.executable, "-m", "prefect", "--no-prompt", "server", "start"]
        command += ["--host", HOST, "--port", self.ports["prefect"]]
        environment = self.environment | {
            "PGPASSWORD": self._secrets["postgres"],
            "PREFECT_HOME": str(self.folder / "prefect"),
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": self._database_url("asyncpg", "prefect"),
            "PREFECT_SERVER_API_AUTH_STRING": self.environment["PREFECT_API_AUTH_STRING"],
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self.folder / "prefect" / "ui"),
        }
        return _Server(command, environment, lambda: httpx.get(f"{self.urls['prefect']}/api/health").raise_for_status())


def _require_programs() -> None:
    if missing := [program for program in ("initdb", "postgres", "weed") if not shutil.which(program)]:
        raise UsageError(f"{format_list(missing)} must be on PATH. conda-forge has them, as postgresql and seaweedfs.")
