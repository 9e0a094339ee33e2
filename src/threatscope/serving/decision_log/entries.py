"""What an entry of the decision log says: the answer, with the hashes of the images and of the bundle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from threatscope.core.results import Result
from threatscope.core.units import UnitResult
from threatscope.io.dicos.identity import Identity
from threatscope.runtime.detector import Detector


@dataclass(frozen=True)
class Origin:
    """Which file and which model a result came from."""

    sha256: str | None  # Of the file's bytes. None if they could not be read.
    model: str
    bundle: str
    bag: str = ""  # The bag's id in the file's header, if that was read.

    @classmethod
    def of(cls, sha256: str | None, detector: Detector, identity: Identity | None = None) -> "Origin":
        """Return the origin of a result that `detector` gave on the file with this hash."""
        return cls(sha256, detector.version, detector.bundle.sha256, identity.bag if identity else "")


def image_entry(result: Result, origin: Origin) -> dict[str, Any]:
    """Return the entry for one image or video."""
    entry = result.as_json() | {"sha256": origin.sha256, "model": origin.model, "bundle": origin.bundle}
    if origin.bag:
        entry["bag"] = origin.bag
    return entry


def unit_entry(result: UnitResult, origins: Sequence[Origin], detector: Detector) -> dict[str, Any]:
    """Return the entry for a unit, whose images have these `origins`. `detector` was in service when it was decided."""
    images = [image_entry(image, origin) for image, origin in zip(result.images, origins, strict=True)]
    return result.as_json() | {"images": images, "model": detector.version, "bundle": detector.bundle.sha256}


def withheld_message(problem: object, decision: str) -> str:
    """Return the `error` of an answer whose decision could not be recorded. It does not hide a threat."""
    return f"{problem}; it would have been {decision}" if decision in ("alarm", "review") else str(problem)
