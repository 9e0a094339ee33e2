"""A training run's inputs, and the folder where it keeps what a later run needs to continue."""

import hashlib
import io
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
import safetensors.torch
import torch

from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, sha256_of, write_atomically, write_json
from threatscope.core.preprocessing import Preprocessing
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.slices import select_slices
from threatscope.datasets.storage import Shards
from threatscope.evaluation.validation_subset import validation_subset
from threatscope.models.build import traits_of
from threatscope.models.protocol import Traits
from threatscope.runtime.bundle import Bundle
from threatscope.training.recipes import Plan, make_plan

Epoch = dict[str, float]


@dataclass(frozen=True)
class Job:
    settings: Train
    dataset: Dataset
    shards: Shards
    checkpoints: Path
    pretrained: Path | None = None
    label: str = "model"
    code: str = ""  # Identifies the code, so that changed code never resumes an old checkpoint.
    parent_tags: dict[str, str] = field(default_factory=dict)

    @cached_property
    def training(self) -> Dataset:
        return select_slices(self.dataset.in_split("train"), self.settings.only, f"{self.label}: train.only")

    @cached_property
    def validation(self) -> Dataset:
        return self.dataset.in_split("val")

    @cached_property
    def validation_subset(self) -> Dataset:
        return validation_subset(self.validation)

    @cached_property
    def traits(self) -> Traits:
        return traits_of(self.settings.architecture)

    @cached_property
    def plan(self) -> Plan:
        self._check()
        return make_plan(self.settings, self.training, self.shards)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(image_size=self.plan.image_size, window=self.shards.window, wiener=self.shards.wiener)

    @cached_property
    def data_hash(self) -> str:
        return hashlib.sha256(f"{self.training.digest()}{self.validation.digest()}".encode()).hexdigest()

    @cached_property
    def folder(self) -> Path:
        """Named by everything that decides the result."""
        inputs = [
            self.label,
            self.code,
            self.settings,
            self.settings.architecture,
            self.plan,
            self.preprocessing,
            self.dataset.info,
        ]
        inputs += [self.data_hash, self.pretrained and sha256_of(self.pretrained)]
        return self.checkpoints / hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]

    def save_bundle(self, folder: Path, weights: dict[str, torch.Tensor]) -> Bundle:
        about = self.dataset.info
        return Bundle.create(
            folder,
            safetensors.torch.save({name: tensor.contiguous() for name, tensor in weights.items()}),
            network=self.settings.architecture,
            interface=self.traits.interface,
            classes=about.classes,
            context=about.context,
            preprocessing=self.preprocessing,
            synthetic=about.synthetic,
        )

    def history(self) -> list[Epoch]:
        path = self.folder / "history.json"
        return read_json(path) if path.is_file() else []

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        buffer = io.BytesIO()  # torch.save on a full disk raises an error that does not say so.
        torch.save(state, buffer)
        write_atomically(self.folder / "checkpoint.pt", buffer.getvalue())
        write_json(self.folder / "history.json", state["history"])

    def load_checkpoint(self) -> dict[str, Any] | None:
        path = self.folder / "checkpoint.pt"
        return torch.load(path, map_location="cpu", weights_only=True) if path.is_file() else None

    def _check(self) -> None:
        name = self.settings.dataset
        for split, part in (("training", self.training), ("validation", self.validation)):
            boxes = part.boxes.filter(crowd=False)
            if part.threat_boxes.filter(crowd=False).is_empty():
                raise ThreatscopeError(f"{self.label}: the {split} images of {name} show no threat. Add some.")
            if self.traits.interface.has_masks and len(bare := boxes.filter(pl.col("mask").is_null())):
                raise ThreatscopeError(
                    f"{self.label} learns masks, but {len(bare)} {split} boxes of {name} have none, such as in "
                    f"{bare['file'][0]}. Label them with polygons, or use a network without segment."
                )
        if self.training.images["uses"].sum() < 2 * self.settings.devices:
            raise ThreatscopeError(f"{self.label}: {name} has too few training images to fill a batch. Add some.")
