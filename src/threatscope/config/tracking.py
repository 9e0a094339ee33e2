"""Where runs and models are recorded: the `tracking` settings, and MLflow's address."""

import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pydantic import field_validator

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError, without_credentials
from threatscope.core.settings import Section

RETRIES_VARIABLE = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"  # MLflow's client reads it for each request.
BRIEF_RETRIES = 3  # MLflow's default of 7 takes four minutes to say that a server is down.


class Tracking(Section):
    """The `tracking` section of params.yaml. With `pixels`, the reports that go to MLflow show images."""

    uri: str | None = None
    experiment: str = "threatscope"
    pixels: bool = False

    @field_validator("uri")
    @classmethod
    def _holds_no_password(cls, uri: str | None) -> str | None:
        if uri and urlsplit(uri).password:
            raise ValueError(
                "it holds a password, and params.yaml goes into git and MLflow. "
                "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD instead."
            )
        return uri


def tracking_uri(project: ProjectPaths, settings: Tracking) -> str:
    """Return MLflow's address: MLFLOW_TRACKING_URI, or else `tracking.uri`, or else the project's own database."""
    return os.environ.get("MLFLOW_TRACKING_URI") or settings.uri or sqlite_uri(project.database)


def tracking_server(project: ProjectPaths, settings: Tracking) -> str:
    """Return the address of the team's MLflow server, without credentials. Refuse a store that is no server."""
    uri = tracking_uri(project, settings)
    if not uri.startswith(("http://", "https://")):
        raise ThreatscopeError(
            "A team needs an MLflow server. Set MLFLOW_TRACKING_URI, or tracking.uri, to its address."
        )
    return without_credentials(uri).rstrip("/")


def sqlite_uri(database: Path) -> str:
    """Return SQLAlchemy's address of a SQLite file."""
    # SQLAlchemy decodes percent signs in the path, and takes a question mark for the start of options.
    return "sqlite:///" + str(database).replace("%", "%25").replace("?", "%3F")


def database_of(uri: str) -> Path | None:
    """Return the file that a SQLite address names, or None for any other kind of address."""
    if not uri.startswith("sqlite:///"):
        return None
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])).absolute()
