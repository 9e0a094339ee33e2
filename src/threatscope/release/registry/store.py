"""Opens a project's MLflow store, which is a SQLite file inside it or the team's server, and translates its errors."""

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, LifecycleStage
from mlflow.exceptions import MlflowException

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import BRIEF_RETRIES, RETRIES_VARIABLE, Tracking, database_of, sqlite_uri, tracking_uri
from threatscope.core.errors import ThreatscopeError, without_credentials
from threatscope.release.registry.relocation import artifact_root, repoint_artifacts

os.environ.setdefault(RETRIES_VARIABLE, str(BRIEF_RETRIES))
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
for _library in ("mlflow", "alembic"):
    logging.getLogger(_library).setLevel(logging.ERROR)

# A pooled connection to SQLite would go on reading a file that a restored backup has replaced.
POOL_VARIABLE = "MLFLOW_SQLALCHEMYSTORE_POOLCLASS"
NO_POOL = "NullPool"
# With this tag, the UI opens an experiment on its runs, and not on the pages for language models.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_MAX_ERROR_CHARACTERS = 400


class Store:
    """An MLflow store. `uri` names one in place of the one that the environment and `settings` name.

    `database` is its file if it is SQLite, and otherwise None. Nothing is opened until `client` is used.
    """

    def __init__(self, project: ProjectPaths, settings: Tracking, uri: str | None = None) -> None:
        self.project = project
        self.settings = settings
        self.uri = uri or tracking_uri(project, settings)
        self.database = database_of(self.uri)

    @cached_property
    def client(self) -> MlflowClient:
        """MLflow's client for runs and for the registry. A SQLite file that does not exist is created."""
        if self.database is None:
            return MlflowClient(self.uri, self.uri)
        # Of processes that race to create the tables, most fail.
        with FileLock(f"{self.database}.lock"):
            if not self.database.exists():
                _create_database(self.database)
            client = _open_without_pool(self.uri)
            if self.database == self.project.database:
                repoint_artifacts(self.database)
        return client

    def experiment(self, name: str | None = None) -> tuple[Experiment, bool]:
        """Return an experiment, by default the project's own, and whether this call had to create it.

        An experiment that someone has deleted is restored.
        """
        name = name or self.settings.experiment
        was_created = False
        if self.client.get_experiment_by_name(name) is None:
            # Left to itself, MLflow would put artifacts under the current folder.
            location = artifact_root(self.database) if self.database else None
            try:
                self.client.create_experiment(name, location, _EXPERIMENT_TAGS)
                was_created = True
            except MlflowException as error:
                if not already_exists(error):
                    raise
        experiment = self.client.get_experiment_by_name(name)
        if experiment.lifecycle_stage == LifecycleStage.DELETED:
            self.client.restore_experiment(experiment.experiment_id)
        return experiment, was_created

    def identity(self) -> str:
        """Return a text that differs for a new store at the same address: when its experiment was created."""
        experiment, _ = self.experiment()
        return str(experiment.creation_time)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn MLflow's errors into a ThreatscopeError that names the store, without its password, and a remedy."""
        try:
            yield
        except MlflowException as error:
            problem = " ".join(error.message.split())[:_MAX_ERROR_CHARACTERS]
            if error.get_http_status_code() in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                remedy = "Check MLFLOW_TRACKING_USERNAME and _PASSWORD."
            else:
                remedy = "Check tracking.uri, and that the server is up."
            raise ThreatscopeError(without_credentials(f"MLflow at {self.uri}: {problem}") + f"\n{remedy}") from None


def is_missing(error: MlflowException) -> bool:
    """Return whether MLflow says that what was asked for does not exist."""
    return bool(error.error_code == "RESOURCE_DOES_NOT_EXIST")


def already_exists(error: MlflowException) -> bool:
    """Return whether MLflow says that what was to be created exists."""
    return bool(error.error_code == "RESOURCE_ALREADY_EXISTS")


def now_ms() -> int:
    """Return the time as MLflow counts it: in milliseconds since 1970."""
    return round(1000 * time.time())


def _open_without_pool(uri: str) -> MlflowClient:
    """Open a SQLite store. MLflow reads the choice of pool from the environment only, when it first connects."""
    was_pool_chosen = POOL_VARIABLE in os.environ
    os.environ.setdefault(POOL_VARIABLE, NO_POOL)
    try:
        client = MlflowClient(uri, uri)
        client.search_registered_models(max_results=1)  # The registry connects at its first use.
    finally:
        if not was_pool_chosen:
            os.environ.pop(POOL_VARIABLE, None)
    return client


def _create_database(database: Path) -> None:
    """Make the file elsewhere and move it in, because MLflow can never again open one that it left half made."""
    with tempfile.TemporaryDirectory(prefix=f"{database.name}.", dir=database.parent) as folder:
        draft = Path(folder, "new.db")
        _open_without_pool(sqlite_uri(draft))
        draft.replace(database)
