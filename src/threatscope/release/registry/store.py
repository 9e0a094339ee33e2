"""A project's MLflow store: SQLite inside it, or the team's server."""

import logging
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking, database_of, sqlite_uri, tracking_uri
from threatscope.core.errors import ThreatscopeError, without_credentials

# MLflow's default of 7 takes four minutes to say that a server is down.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
for _library in ("mlflow", "alembic"):
    logging.getLogger(_library).setLevel(logging.ERROR)

POOL_CLASS, NO_POOL = "MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool"
_OPEN_ON_RUNS = {"mlflow.experimentKind": "custom_model_development"}  # Not on the pages for language models.
_PATH_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


class Store:
    def __init__(self, project: ProjectPaths, settings: Tracking, uri: str | None = None) -> None:
        self.project, self.settings = project, settings
        self.uri = uri or tracking_uri(project, settings)
        self.database = database_of(self.uri)

    @cached_property
    def client(self) -> MlflowClient:
        if self.database is None:
            return MlflowClient(self.uri, self.uri)
        # Of processes that race to create the tables, most fail.
        with FileLock(f"{self.database}.lock"):
            if not self.database.exists():
                _create(self.database)
            client = _opened(self.uri)
            if self.database == self.project.database:
                _follow_move(self.database)
        return client

    def experiment(self, name: str | None = None) -> tuple[Experiment, bool]:
        """The experiment, by default the project's own, and whether this call created it."""
        name, created = name or self.settings.experiment, False
        if self.client.get_experiment_by_name(name) is None:
            # Left to itself, MLflow would put artifacts under the current folder.
            location = (self.database.parent / "mlruns").as_uri() if self.database else None
            try:
                created = bool(self.client.create_experiment(name, location, _OPEN_ON_RUNS))
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment = self.client.get_experiment_by_name(name)
        if experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        return experiment, created

    def identity(self) -> str:
        """Differs for a new store at the same address."""
        return str(self.experiment()[0].creation_time)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turns MLflow's errors into ours."""
        try:
            yield
        except MlflowException as error:
            said = f"MLflow at {self.uri}: {' '.join(error.message.split())[:400]}"
            refused = error.get_http_status_code() in (401, 403)
            advice = "MLFLOW_TRACKING_USERNAME and _PASSWORD" if refused else "tracking.uri, and that the server is up"
            raise ThreatscopeError(without_credentials(said) + f"\nCheck {advice}.") from None


def _opened(uri: str) -> MlflowClient:
    """Without a pool of connections: one that stayed open would go on reading a file that has been replaced."""
    pool_was_chosen = POOL_CLASS in os.environ
    os.environ.setdefault(POOL_CLASS, NO_POOL)
    try:
        client = MlflowClient(uri, uri)
        client.search_registered_models(max_results=1)
    finally:
        if not pool_was_chosen:
            os.environ.pop(POOL_CLASS, None)
    return client


def _create(database: Path) -> None:
    """MLflow makes its tables in many steps, and can never again open a file that it left half made."""
    with tempfile.TemporaryDirectory(prefix=f"{database.name}.", dir=database.parent) as folder:
        _opened(sqlite_uri(Path(folder, "new.db")))
        Path(folder, "new.db").replace(database)


def _follow_move(database: Path) -> None:
    """MLflow stores artifacts' absolute paths, and has no call to change them when the project is moved or copied."""
    now = (database.parent / "mlruns").as_uri()
    with closing(sqlite3.connect(database)) as connection, connection:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE 'file:%/mlruns'"
        for earlier in [location for (location,) in connection.execute(query) if location != now]:
            for table, column in _PATH_COLUMNS:
                connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (earlier, now))


def is_missing(error: MlflowException) -> bool:
    # A missing alias is reported as a bad parameter.
    return error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
