"""A model as it is served: weights in safetensors, and everything else that decides a result in JSON."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import orjson

from threatscope.config.networks import Network
from threatscope.config.section import Section
from threatscope.errors import ThreatscopeError
from threatscope.evaluation.operating_point import OperatingPoint
from threatscope.files import read_json, sha256_of, write_json, write_whole
from threatscope.inference.preprocess import Preprocessing

FORMAT = 1
MANIFEST = "bundle.json"
WEIGHTS = "model.safetensors"


class Manifest(Section):
    format: int = FORMAT
    network: Network
    classes: list[str]
    context: list[str]
    preprocessing: Preprocessing
    runtime: str = "torch"
    synthetic: bool
    weights_sha256: str
    alarm: OperatingPoint | None = None
    review: OperatingPoint | None = None


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        try:
            stored = read_json(path)
        except (FileNotFoundError, orjson.JSONDecodeError):
            raise ThreatscopeError(f"{path} is missing or damaged, so {folder} is no bundle.") from None
        if isinstance(stored, dict) and isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
            raise ThreatscopeError(
                f"{path} has format {stored['format']}, but this version reads up to {FORMAT}. Upgrade threatscope."
            )
        manifest = Manifest.parse(stored, path)
        if not (folder / WEIGHTS).is_file() or sha256_of(folder / WEIGHTS) != manifest.weights_sha256:
            raise ThreatscopeError(f"{folder / WEIGHTS} is not the file that was packaged. Fetch the bundle again.")
        return cls(folder, manifest)

    @classmethod
    def create(cls, folder: Path, weights: bytes, **described: Any) -> Self:
        """`described` is the manifest, but for the weights' hash."""
        write_whole(folder / WEIGHTS, weights)
        manifest = Manifest.model_validate(described | {"weights_sha256": sha256_of(folder / WEIGHTS)})
        write_json(folder / MANIFEST, manifest.model_dump())
        return cls(folder, manifest)

    @property
    def points(self) -> dict[str, OperatingPoint]:
        if self.manifest.alarm is None or self.manifest.review is None:
            raise ThreatscopeError(f"{self.folder} has no thresholds yet. Use the bundle that `package` makes of it.")
        return {"alarm": self.manifest.alarm, "review": self.manifest.review}

    @cached_property
    def sha256(self) -> str:
        return sha256_of(self.folder / MANIFEST)  # It holds the weights' hash.
