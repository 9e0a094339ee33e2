"""A model as it is served: weights, perhaps a graph of them, and everything else that decides a result in JSON."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import StringConstraints, ValidationError, model_validator

from threatscope.config.networks import Network
from threatscope.config.package import Package
from threatscope.core.decision import DecisionRule
from threatscope.core.errors import ThreatscopeError, format_list, refuse_newer
from threatscope.core.files import sha256_of, write_atomically, write_json
from threatscope.core.model_interface import ModelInterface
from threatscope.core.preprocessing import Preprocessing
from threatscope.core.settings import Section
from threatscope.core.thresholds import OperatingPoint

FORMAT = 2  # A bundle of format 1 has no checks on its images, and its network proposes one class for each cell.
MANIFEST = "bundle.json"
WEIGHTS = "model.safetensors"
ONNX, GRAPH, GRAPH_WEIGHTS = "model.onnx", "model.xml", "model.bin"
BOX_GRAPH = "boxes_%d.onnx"  # By stride.
DRIFT = "drift.json"

Engine = Literal["torch", "cuda", "onnx", "openvino", "int8", "int8-backbone"]
IN_INT8: list[Engine] = ["int8", "int8-backbone"]


class Variant(Section):
    """How the network is run. The defaults are the reference, which every other variant is scored against."""

    engine: Engine = "torch"
    crop_margin: int | None = None  # If set, the empty surroundings are cut away, but for this many pixels.
    reduced_jpeg: bool = False
    silent_strides: list[int] = []  # The head's levels that the graph leaves out.
    shapes: list[list[int]] = []  # The heights and widths that the network is given, smallest first.

    def __str__(self) -> str:
        cropped = "" if self.crop_margin is None else f", cropped to content and {self.crop_margin} px"
        silent = f", without strides {format_list(self.silent_strides)}" * bool(self.silent_strides)
        return self.engine + silent + cropped + ", JPEG decoded small" * self.reduced_jpeg


class Manifest(Section):
    format: int = FORMAT
    network: Network
    interface: ModelInterface
    classes: list[str]
    context: list[str]
    preprocessing: Preprocessing
    variant: Variant = Variant()
    synthetic: bool
    files: dict[Annotated[str, StringConstraints(pattern=r"^\w+\.\w+$")], str]  # Each one's SHA-256.
    package: Package = Package()  # What the thresholds were chosen for.
    alarm: OperatingPoint | None = None
    review: OperatingPoint | None = None

    @model_validator(mode="before")
    @classmethod
    def _add_missing_interface(cls, values: Any) -> Any:
        """Give a manifest that stores no interface, as those of format 1 do not, the one of its network."""
        if isinstance(values, dict) and "interface" not in values:
            with suppress(ValidationError):  # The field's own validation reports a faulty network.
                return values | {"interface": Network.model_validate(values.get("network")).interface}
        return values

    @property
    def class_groups(self) -> list[list[int]]:
        """The ids of the classes that share their thresholds. The context classes are one group.

        Boxes compete for a cell, or for a place among the best, only within a group. Otherwise a box that decides
        nothing, such as a person's, could displace one that would raise an alarm.
        """
        own_budget = {*self.package.alarm.pfa_by_class, *self.package.review.pfa_by_class}
        groups = defaultdict(list)
        for class_id, name in enumerate(self.classes):
            groups[name in self.context, name if name in own_budget else None].append(class_id)
        return list(groups.values())


@dataclass(frozen=True)
class Bundle:
    """It holds its files' bytes, so what runs is what was checked, whatever becomes of the folder."""

    folder: Path
    manifest: Manifest
    files: Mapping[str, bytes] = field(repr=False)
    sha256: str = ""  # Of the saved manifest, which holds the other files' hashes.
    # The saved manifest itself. A copy repeats it to the byte, so it has the same hash whichever version writes it.
    saved_manifest: bytes = field(default=b"", repr=False)

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        try:
            saved = path.read_bytes()
            stored = orjson.loads(saved)
        except (FileNotFoundError, NotADirectoryError, orjson.JSONDecodeError):
            raise ThreatscopeError(f"{path} is missing or damaged, so {folder} is no bundle.") from None
        refuse_newer(path, isinstance(stored, dict) and stored.get("format"), FORMAT)
        manifest = Manifest.parse(stored, path)
        files = {name: (folder / name).read_bytes() for name in manifest.files if (folder / name).is_file()}
        if altered := sorted(manifest.files.items() - _hashes(files).items()):
            raise ThreatscopeError(
                f"{folder / altered[0][0]} is not the file that was packaged. Fetch the bundle again."
            )
        return cls(folder, manifest, files, sha256_of(path), saved)

    @classmethod
    def create(cls, folder: Path, weights: bytes, **described: Any) -> Self:
        """`described` is the manifest, but for the files' hashes."""
        return cls(folder, Manifest.model_validate(described | {"files": {}}), {WEIGHTS: weights}).save(folder)

    def with_changes(self, files: Mapping[str, bytes], **described: Any) -> Self:
        """The same weights, with these other files."""
        manifest = self.manifest.model_copy(update=described)
        return type(self)(self.folder, manifest, {**files, WEIGHTS: self.files[WEIGHTS]})

    def save(self, folder: Path) -> Self:
        for name, content in self.files.items():
            write_atomically(folder / name, content)
        manifest = self.manifest.model_copy(update={"files": _hashes(self.files)})
        path = folder / MANIFEST
        if self.saved_manifest:
            write_atomically(path, self.saved_manifest)
        else:
            write_json(path, manifest.model_dump())
        return type(self)(folder, manifest, self.files, sha256_of(path), path.read_bytes())

    @property
    def operating_points(self) -> dict[str, OperatingPoint]:
        if self.manifest.alarm is None or self.manifest.review is None:
            raise ThreatscopeError(f"{self.folder} has no thresholds yet. Use the bundle that `package` makes of it.")
        return {"alarm": self.manifest.alarm, "review": self.manifest.review}

    @cached_property
    def rule(self) -> DecisionRule:
        def of_threats(point: OperatingPoint) -> dict[str, float]:
            return {name: value for name, value in point.thresholds.items() if name not in self.manifest.context}

        return DecisionRule(of_threats(self.operating_points["alarm"]), of_threats(self.operating_points["review"]))


def _hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)}
