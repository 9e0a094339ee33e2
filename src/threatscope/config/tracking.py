"""Where runs and models are recorded."""

from urllib.parse import urlsplit

from pydantic import field_validator

from threatscope.core.settings import Section


class Tracking(Section):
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
