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

from threatscope.config.parts import parts_in
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, sha256_of, write_atomically, write_json
from threatscope.core.preprocessing import Preprocessing
from threatscope.core.pretrained_source import PretrainedSource
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.slices import select_slices
from threatscope.datasets.storage import Shards
from threatscope.datasets.unlabelled import UnlabelledImages
from threatscope.evaluation.validation_subset import validation_subset
from threatscope.models.build import traits_of
from threatscope.models.protocol import Traits
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.variant import Variant
from threatscope.training.plan import Plan
from threatscope.training.recipes import MIN_BATCH_PER_DEVICE, make_plan
from threatscope.user_code.sources import read_sources

Epoch = dict[str, float]  # One epoch's number, rate, losses, validation scores and seconds.

CHECKPOINT = "checkpoint.pt"
HISTORY = "history.json"
FOLDER_NAME_LENGTH = 24  # Hexadecimal digits.


@dataclass(frozen=True)
class Job:
    """All that one training run depends on."""

    settings: Train
    dataset: Dataset  # Its training and validation splits are used.
    shards: Shards
    checkpoints: Path  # The folder that holds each job's own.
    pretrained: Path | None = None  # The weights file to start from.
    label: str = "model"  # What messages call the run.
    code: str = ""  # The code's fingerprint, so that changed code never resumes an old checkpoint.
    parent_tags: dict[str, str] = field(default_factory=dict)  # They name its parent model and its teacher.
    teacher: Path | None = None  # The folder of the bundle to learn from.
    unlabelled: UnlabelledImages | None = None
    pretrained_source: PretrainedSource | None = None  # What the bundle and the record say of `pretrained`.

    @cached_property
    def training(self) -> Dataset:
        """The training images that `train.only` selects."""
        return select_slices(self.dataset.in_split("train"), self.settings.only, f"{self.label}: train.only")

    @cached_property
    def validation(self) -> Dataset:
        """All validation images."""
        return self.dataset.in_split("val")

    @cached_property
    def validation_subset(self) -> Dataset:
        """The validation images that are scored after each epoch."""
        return validation_subset(self.validation)

    @cached_property
    def traits(self) -> Traits:
        """The facts about the job's network."""
        return traits_of(self.settings.architecture)

    @cached_property
    def plan(self) -> Plan:
        """The run's hyperparameters. Data that cannot be trained on is refused here."""
        self._check_labels("training", self.training)
        self._check_labels("validation", self.validation)
        if self.training.images["uses"].sum() < MIN_BATCH_PER_DEVICE * self.settings.devices:
            raise ThreatscopeError(
                f"{self.label}: {self.settings.dataset} has too few training images to fill a batch. Add some."
            )
        return make_plan(self.settings, self.training, self.shards)

    @property
    def preprocessing(self) -> Preprocessing:
        """The steps from an image to the network's input, which serving must repeat."""
        return Preprocessing(image_size=self.plan.image_size, window=self.shards.window, wiener=self.shards.wiener)

    @property
    def variant(self) -> Variant:
        """The shortcuts that the network is trained with, and that serving must take too."""
        return Variant(reduced_jpeg=self.plan.reduced_jpeg, crop_margin=self.plan.crop_margin)

    @cached_property
    def data_hash(self) -> str:
        """The SHA-256 of the training and validation data."""
        return hashlib.sha256(f"{self.training.digest()}{self.validation.digest()}".encode()).hexdigest()

    @cached_property
    def part_hashes(self) -> dict[str, str]:
        """The hash of the user's own `network` and `augmentation`, if there are any, as training starts."""
        return {key: read_sources(part).sha256 for key, part in parts_in(self.settings).items()}

    @cached_property
    def folder(self) -> Path:
        """The job's own folder. Its name is a hash of everything that decides the result."""
        inputs = [
            self.label,
            self.code,
            self.part_hashes,
            self.settings,
            self.settings.architecture,
            self.plan,
            self.preprocessing,
            self.dataset.info,
            self.data_hash,
            sha256_of(self.pretrained) if self.pretrained else None,
            self.pretrained_source,
            Bundle.load(self.teacher).sha256 if self.teacher else None,
            self.unlabelled.images["sha256"].to_list() if self.unlabelled else None,
        ]
        return self.checkpoints / hashlib.sha256(repr(inputs).encode()).hexdigest()[:FOLDER_NAME_LENGTH]

    def save_bundle(self, folder: Path, weights: dict[str, torch.Tensor]) -> Bundle:
        """Write trained weights as a bundle. It has no thresholds until it is packaged."""
        info = self.dataset.info
        network = self.settings.architecture.model_copy(update={"code_sha256": self.part_hashes.get("network")})
        interface = self.traits.interface
        if network.code:  # Heat maps need the network's code, which is never loaded for a bundle.
            interface = interface.model_copy(update={"has_heat_maps": False})
        return Bundle.create(
            folder,
            safetensors.torch.save({name: tensor.contiguous() for name, tensor in weights.items()}),
            network=network,
            interface=interface,
            classes=info.classes,
            context=info.context,
            preprocessing=self.preprocessing,
            variant=self.variant,
            synthetic=info.synthetic or bool(self.teacher and Bundle.load(self.teacher).manifest.synthetic),
            pretrained=self.pretrained_source,
        )

    def history(self) -> list[Epoch]:
        """Return the epochs that are saved so far. Another thread or process may ask while training goes on."""
        path = self.folder / HISTORY
        return read_json(path) if path.is_file() else []

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        """Replace the checkpoint and the history. A kill at any moment leaves each of them whole."""
        buffer = io.BytesIO()  # torch.save on a full disk raises an error that does not say so.
        torch.save(state, buffer)
        write_atomically(self.folder / CHECKPOINT, buffer.getvalue())
        write_json(self.folder / HISTORY, state["history"])

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Return the last saved state, with its tensors on the CPU, or None if there is none."""
        path = self.folder / CHECKPOINT
        return torch.load(path, map_location="cpu", weights_only=True) if path.is_file() else None

    def _check_labels(self, split_name: str, split: Dataset) -> None:
        """Refuse a split that shows no threat, or that lacks masks which the network needs."""
        dataset_name = self.settings.dataset
        if split.threat_boxes.filter(crowd=False).is_empty():
            raise ThreatscopeError(f"{self.label}: the {split_name} images of {dataset_name} show no threat. Add some.")
        if not self.traits.interface.has_masks:
            return
        without_mask = split.boxes.filter(pl.col("mask").is_null(), crowd=False)
        if len(without_mask):
            raise ThreatscopeError(
                f"{self.label} learns masks, but {len(without_mask)} {split_name} boxes of {dataset_name} have none, "
                f"such as in {without_mask['file'][0]}. Label them with polygons, or use a network without segment."
            )
