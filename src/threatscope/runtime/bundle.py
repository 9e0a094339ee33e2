"""A bundle is a model as it is served: its weights, a backend's files, and a manifest of all else that decides."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import orjson
from pydantic import StringConstraints, ValidationError, model_validator

from threatscope.config.networks import Network
from threatscope.config.package import Package
from threatscope.core.arrays import Pixels
from threatscope.core.decision import DecisionRule
from threatscope.core.errors import ThreatscopeError, refuse_newer
from threatscope.core.files import sha256_of, write_atomically, write_json
from threatscope.core.model_interface import ModelInterface
from threatscope.core.preprocessing import Preprocessing
from threatscope.core.pretrained_source import PretrainedSource
from threatscope.core.settings import Section
from threatscope.core.thresholds import OperatingPoint
from threatscope.core.units import ViewCount
from threatscope.runtime.tiling import Tile, split_into_tiles
from threatscope.runtime.variant import Variant

FORMAT = 2  # A bundle of format 1 has no checks on its images, and its network gives one class for each cell.
MANIFEST = "bundle.json"
WEIGHTS = "model.safetensors"
ONNX = "model.onnx"
GRAPH = "model.xml"  # With GRAPH_WEIGHTS, the graph in OpenVINO's own form.
GRAPH_WEIGHTS = "model.bin"
BOX_GRAPH = "boxes_%d.onnx"  # By stride.
DRIFT = "drift.json"


class Manifest(Section):
    """The content of `bundle.json`. A bundle that training has just left has no thresholds yet."""

    format: int = FORMAT
    network: Network
    interface: ModelInterface
    classes: list[str]
    context: list[str]  # The classes that are listed in results, but decide nothing.
    preprocessing: Preprocessing
    variant: Variant = Variant()
    synthetic: bool  # The model was trained on generated data.
    pretrained: PretrainedSource | None = None  # The weights that it, or its first ancestor, started from.
    files: dict[Annotated[str, StringConstraints(pattern=r"^\w+\.\w+$")], str]  # The SHA-256 of each file.
    package: Package = Package()  # What the thresholds were chosen for.
    alarm: OperatingPoint | None = None
    review: OperatingPoint | None = None
    views: ViewCount | None = None  # Of the units that the thresholds were chosen on. None for single images.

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
        with_separate_budget = {*self.package.alarm.pfa_by_class, *self.package.review.pfa_by_class}
        groups = defaultdict(list)
        for class_id, name in enumerate(self.classes):
            is_context = name in self.context
            budget_name = name if name in with_separate_budget else None
            groups[is_context, budget_name].append(class_id)
        return list(groups.values())

    def split_into_tiles(self, rgb: Pixels) -> list[Tile]:
        """Return the tiles in which this variant of the network sees an (H, W, 3) image that is at its scale."""
        size = self.preprocessing.image_size
        shapes = [[size, size]] if self.interface.square_input else self.variant.shapes
        return split_into_tiles(rgb, size, self.variant.crop_margin, shapes, stride=self.interface.stride)


@dataclass(frozen=True)
class Bundle:
    """A manifest and its files. The files are held in memory, so what runs is what was checked."""

    folder: Path
    manifest: Manifest
    files: Mapping[str, bytes] = field(repr=False)
    sha256: str = ""  # Of the saved manifest, which holds the other files' hashes.
    # The saved manifest itself. A copy repeats it to the byte, so it has the same hash whichever version writes it.
    saved_manifest: bytes = field(default=b"", repr=False)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a bundle's folder. A newer format, or a file that does not have the manifest's hash, is refused."""
        path = folder / MANIFEST
        try:
            saved = path.read_bytes()
            stored = orjson.loads(saved)
        except (FileNotFoundError, NotADirectoryError, orjson.JSONDecodeError):
            raise ThreatscopeError(f"{path} is missing or damaged, so {folder} is no bundle.") from None
        refuse_newer(path, isinstance(stored, dict) and stored.get("format"), FORMAT)
        manifest = Manifest.parse(stored, path)
        files = {name: (folder / name).read_bytes() for name in manifest.files if (folder / name).is_file()}
        hashes = _hashes(files)
        for name in sorted(manifest.files):
            if hashes.get(name) != manifest.files[name]:
                raise ThreatscopeError(f"{folder / name} is not the file that was packaged. Fetch the bundle again.")
        return cls(folder, manifest, files, sha256_of(path), saved)

    @classmethod
    def create(cls, folder: Path, weights: bytes, **manifest_fields: Any) -> Self:
        """Save new weights as a bundle in `folder`, and return it. `manifest_fields` are all but the files' hashes."""
        manifest = Manifest.model_validate(manifest_fields | {"files": {}})
        return cls(folder, manifest, {WEIGHTS: weights}).save(folder)

    def with_changes(self, files: Mapping[str, bytes], **manifest_fields: Any) -> Self:
        """Return an unsaved bundle with the same weights, `files` in place of all others, and these fields changed."""
        manifest = self.manifest.model_copy(update=manifest_fields)
        return type(self)(self.folder, manifest, {**files, WEIGHTS: self.files[WEIGHTS]})

    def save(self, folder: Path) -> Self:
        """Write the bundle to `folder`, its manifest last, and return it as saved, with its hash."""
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
        """The thresholds of `alarm` and of `review`. Raises an error if the bundle has not been calibrated."""
        if self.manifest.alarm is None or self.manifest.review is None:
            raise ThreatscopeError(f"{self.folder} has no thresholds yet. Use the bundle that `package` makes of it.")
        return {"alarm": self.manifest.alarm, "review": self.manifest.review}

    @cached_property
    def rule(self) -> DecisionRule:
        """The rule that turns this model's scores into decisions."""

        def threat_thresholds(point: OperatingPoint) -> dict[str, float]:
            return {name: value for name, value in point.thresholds.items() if name not in self.manifest.context}

        return DecisionRule(
            threat_thresholds(self.operating_points["alarm"]), threat_thresholds(self.operating_points["review"])
        )


def box_graphs_by_stride(files: Mapping[str, bytes]) -> dict[int, bytes]:
    """Return the box graphs among a bundle's files, from the finest level to the coarsest."""
    graphs = {}
    for name, content in files.items():
        match = re.fullmatch(r"boxes_(\d+)\.onnx", name)
        if match:
            graphs[int(match[1])] = content
    return dict(sorted(graphs.items()))


def _hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)}
