"""The server's answers: what a caller gets, and what the decision log keeps of it."""

from typing import Any, NamedTuple

from threatscope.core.results import Result
from threatscope.core.units import UnitResult
from threatscope.runtime.detector import Detector
from threatscope.serving.decision_log.entries import Origin, image_entry, unit_entry


class ImageAnswer(NamedTuple):
    """The result that `detector` gave on the upload with the hash `sha256`, which is None for a refused request."""

    result: Result
    detector: Detector
    sha256: str | None = None
    pictures: dict[str, Any] | None = None  # Those of /explain. They are not logged.

    def as_json(self) -> dict[str, Any]:
        """Return what the caller gets."""
        return self.result.as_json() | _model_names(self.detector) | (self.pictures or {})

    def as_entry(self) -> dict[str, Any]:
        """Return what the log keeps."""
        return image_entry(self.result, Origin.of(self.sha256, self.detector))


class UnitAnswer(NamedTuple):
    """The result that `detector` gave on a unit, whose uploads have these `origins`."""

    result: UnitResult
    detector: Detector
    origins: list[Origin]

    def as_json(self) -> dict[str, Any]:
        """Return what the caller gets."""
        return self.result.as_json() | _model_names(self.detector)

    def as_entry(self) -> dict[str, Any]:
        """Return what the log keeps."""
        return unit_entry(self.result, self.origins, self.detector)


def _model_names(detector: Detector) -> dict[str, Any]:
    return {"model": detector.version, "bundle": detector.bundle.sha256, "synthetic": detector.manifest.synthetic}
