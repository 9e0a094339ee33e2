"""The team's four servers as plain processes on loopback: PostgreSQL, SeaweedFS for S3, MLflow and Prefect."""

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
from typing import Any, Self

import httpx
import orjson
import psycopg
from filelock import FileLock, Timeout

from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.core.files import read_json
from threatscope.orchestration.processes import Guarded
from threatscope.pipeline.dvc import stage_environment

HOST = "127.0.0.1"
USER = "threatscope"
ARTIFACTS = "threatscope-mlflow"
START_SECONDS = 180
# Each takes the next port. SeaweedFS also takes its own four plus 10,000, for gRPC.
_PORTS = ("prefect", "mlflow", "s3", "master", "volume", "filer", "postgres")
_SECRETS = ("postgres", "s3", "s3_signing", "mlflow", "mlflow_session", "prefect")


class Servers(ExitStack):
    def __init__(self, folder: Path, first_port: int) -> None:
        super().__init__()
        self.folder = folder.resolve()
        self.ports = {name: first_port + place for place, name in enumerate(_PORTS)}
        self.urls = {name: f"http://{HOST}:{self.ports[name]}" for name in ("prefect", "mlflow", "s3")}
        self.running: dict[str, Guarded] = {}

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.callback(self.close)
            self._prepare()
            self.start("postgres", "s3")
            with self._database() as connection:
                for name in ("mlflow", "prefect"):
                    with suppress(psycopg.errors.DuplicateDatabase):
                        connection.execute(f"CREATE DATABASE {name}")
            self.start("mlflow", "prefect")
            lines = [f"export {name}={shlex.quote(value)}\n" for name, value in self.environment.items()]
            self._write_private("team.env", "".join(lines).encode())
            undo.pop_all()
        return self

    @property
    def environment(self) -> dict[str, str]:
        """What a user or a worker needs to reach them."""
        return {
            "AWS_ENDPOINT_URL": self.urls["s3"],
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": self._secrets["s3"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "MLFLOW_TRACKING_URI": self.urls["mlflow"],
            "MLFLOW_TRACKING_USERNAME": USER,
            "MLFLOW_TRACKING_PASSWORD": self._secrets["mlflow"],
            "PREFECT_API_URL": f"{self.urls['prefect']}/api",
            "PREFECT_API_AUTH_STRING": f"{USER}:{self._secrets['prefect']}",
        }

    def start(self, *names: str) -> None:
        """Side by side, and until each answers."""
        for name in names:
            command, environment = getattr(self, f"_{name}")()
            (self.folder / name).mkdir(mode=0o700, exist_ok=True)
            with (self.folder / f"{name}.log").open("ab") as log:
                options = {"cwd": self.folder / name, "stdout": log, "stderr": log}
                options |= self._as_postgres() if name == "postgres" else {}
                self.running[name] = Guarded(command, 20, env=stage_environment() | environment, **options)
            self.callback(self.running[name].end)
        probes: dict[str, Callable[[], Any]] = {
            "postgres": lambda: self._database().close(),
            "s3": self._make_artifact_bucket,
            "mlflow": lambda: httpx.get(f"{self.urls['mlflow']}/health").raise_for_status(),
            "prefect": lambda: httpx.get(f"{self.urls['prefect']}/api/health").raise_for_status(),
        }
        deadline, waiting = time.monotonic() + START_SECONDS, list(names)
        while waiting:
            self.watch()
            try:
                probes[waiting[0]]()
                waiting.pop(0)
            except (psycopg.Error, httpx.HTTPError, ConnectionError):
                if time.monotonic() > deadline:
                    raise ThreatscopeError(
                        f"{waiting[0]} does not answer. See {self.folder / waiting[0]}.log."
                    ) from None
                time.sleep(0.3)

    def watch(self) -> None:
        for name, server in self.running.items():
            if server.process.poll() is not None:
                raise ThreatscopeError(f"{name} has stopped. {self.folder / name}.log says why.")

    def _prepare(self) -> None:
        if missing := [program for program in ("initdb", "postgres", "weed") if not shutil.which(program)]:
            raise UsageError(
                f"{format_list(missing)} must be on PATH. conda-forge has them, as postgresql and seaweedfs."
            )
        if self.folder.is_dir() and any(self.folder.iterdir()) and not (self.folder / "secrets.json").exists():
            raise UsageError(f"{self.folder} holds other files. Give the servers a folder of their own.")
        self.folder.mkdir(mode=0o711, parents=True, exist_ok=True)
        if not (self.folder / "secrets.json").exists():
            self._write_private("secrets.json", orjson.dumps({name: secrets.token_hex(24) for name in _SECRETS}))
        (self.folder / ".gitignore").write_text("*\n")
        self._secrets: dict[str, str] = read_json(self.folder / "secrets.json")
        try:
            self.enter_context(FileLock(self.folder / "lock", blocking=False))
        except Timeout:
            raise ThreatscopeError(f"The servers of {self.folder} are running already.") from None
        for port in self.ports.values():
            try:
                socket.create_server((HOST, port)).close()
            except OSError:
                raise UsageError(f"Port {port} is in use. Give another --port; the next six are taken too.") from None

    def _write_private(self, name: str, content: bytes) -> None:
        (self.folder / name).touch(0o600)
        (self.folder / name).write_bytes(content)

    def _database(self) -> psycopg.Connection[Any]:
        login = {"user": USER, "password": self._secrets["postgres"], "dbname": "postgres"}
        return psycopg.connect(f"host={HOST} port={self.ports['postgres']}", autocommit=True, **login)  # type: ignore[arg-type]

    def _database_url(self, driver: str, name: str) -> str:
        """The password goes in PGPASSWORD, so that no command line or log shows it."""
        return f"postgresql+{driver}://{USER}@{HOST}:{self.ports['postgres']}/{name}"

    def _make_artifact_bucket(self) -> None:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        keys = {"aws_access_key_id": USER, "aws_secret_access_key": self._secrets["s3"], "region_name": "us-east-1"}
        client = boto3.client("s3", endpoint_url=self.urls["s3"], config=Config(retries={"max_attempts": 0}), **keys)
        try:
            if ARTIFACTS not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
                client.create_bucket(Bucket=ARTIFACTS)
            client.put_object(Bucket=ARTIFACTS, Key="ready", Body=b"The store can be written.\n" * 100)
        except (BotoCoreError, ClientError) as error:
            raise ConnectionError from error

    def _as_postgres(self) -> dict[str, Any]:
        """PostgreSQL refuses to run as root."""
        if os.geteuid():
            return {}
        shutil.chown(self.folder / "postgres", "nobody")
        return {"user": "nobody", "group": 65534, "extra_groups": []}

    def _postgres(self) -> tuple[list[object], dict[str, str]]:
        home = self.folder / "postgres"
        home.mkdir(mode=0o700, exist_ok=True)
        if not (home / "data" / "PG_VERSION").exists():
            (home / "password").write_text(self._secrets["postgres"])  # The folder is private.
            command = ["initdb", "-D", "data", "-U", USER, "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
            done = subprocess.run(command, cwd=home, capture_output=True, text=True, check=False, **self._as_postgres())
            (home / "password").unlink()
            if done.returncode:
                advice = "" if os.geteuid() else " Under root it runs as nobody, who must be able to reach the folder."
                raise ThreatscopeError(f"PostgreSQL cannot be set up in {home}: {done.stderr.strip()}{advice}")
        return ["postgres", "-D", "data", "-h", HOST, "-p", self.ports["postgres"], "-k", ""], {}

    def _s3(self) -> tuple[list[object], dict[str, str]]:
        options = (
            f"-dir=. -ip={HOST} -ip.bind={HOST} -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0 "
            "-volume.preStopSeconds=0 -filer.localSocket=filer.sock -s3 -s3.port.iceberg=0 -s3.localSocket=s3.sock"
        )
        ports = [f"-{name}.port={self.ports[name]}" for name in ("master", "volume", "filer", "s3")]
        # Without these keys, the filer and the volumes would hand out the same files with no credentials.
        signed = [f"WEED_JWT_{part}SIGNING_{use}KEY" for part in ("", "FILER_") for use in ("", "READ_")]
        keys = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": self._secrets["s3"]}
        return ["weed", "server", *options.split(), *ports], keys | dict.fromkeys(signed, self._secrets["s3_signing"])

    def _mlflow(self) -> tuple[list[object], dict[str, str]]:
        options = ["--host", HOST, "--port", self.ports["mlflow"], "--workers", 1, "--app-name", "basic-auth"]
        options += ["--backend-store-uri", self._database_url("psycopg", "mlflow")]
        options += ["--artifacts-destination", f"s3://{ARTIFACTS}"]
        return [sys.executable, "-m", "mlflow", "server", *options], self.environment | {
            "PGPASSWORD": self._secrets["postgres"],
            "MLFLOW_AUTH_ADMIN_USERNAME": USER,
            "MLFLOW_AUTH_ADMIN_PASSWORD": self._secrets["mlflow"],
            "MLFLOW_FLASK_SERVER_SECRET_KEY": self._secrets["mlflow_session"],
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }

    def _prefect(self) -> tuple[list[object], dict[str, str]]:
        options = ["server", "start", "--host", HOST, "--port", self.ports["prefect"]]
        return [sys.executable, "-m", "prefect", "--no-prompt", *options], self.environment | {
            "PGPASSWORD": self._secrets["postgres"],
            "PREFECT_HOME": str(self.folder / "prefect"),
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": self._database_url("asyncpg", "prefect"),
            "PREFECT_SERVER_API_AUTH_STRING": self.environment["PREFECT_API_AUTH_STRING"],
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self.folder / "prefect" / "ui"),
        }
