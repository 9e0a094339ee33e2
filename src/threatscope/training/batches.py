"""The data loader. A batch follows from the seed and the run's state, so any worker process can make it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from threatscope.models.batch import Targets
from threatscope.training.augmentation.pipeline import Augmentation
from threatscope.training.augmentation.training_image import RunState, SourceImage, TrainingImage
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job
from threatscope.training.scored_boxes import as_targets


class LoadedBatch(NamedTuple):
    """Augmented images and their labels, on the CPU and not yet normalised."""

    rgb: Tensor  # (B, 3, H, W) bytes, with the channels last in memory
    targets: Targets


class Batches(Dataset):
    """One process's share of each batch of a run, indexed by the run's state."""

    def __init__(
        self,
        job: Job,
        cache: ImageCache,
        rank: int = 0,
        model_labelled: Sequence[SourceImage] = (),
        known_classes: NDArray[np.bool_] | None = None,
    ) -> None:
        """`known_classes` is False for a class that the `model_labelled` images have no labels of."""
        self.augmentation = Augmentation(job, cache, model_labelled)
        self.known_classes = known_classes
        self.with_masks = job.traits.interface.has_masks
        self.batch_size = job.plan.batch
        self.places = range(rank, job.plan.batch, job.settings.devices)  # This process's images of the whole batch.

    def __getitem__(self, state: RunState) -> LoadedBatch:
        side = self.augmentation.side
        buffers = np.empty((len(self.places), side, side, 3), np.uint8)
        images = [
            self.augmentation.make_image(rgb, state.step * self.batch_size + place, state)
            for rgb, place in zip(buffers, self.places, strict=True)
        ]
        return LoadedBatch(torch.from_numpy(buffers).permute(0, 3, 1, 2), self._collate_targets(images))

    def load(self, states: Iterable[RunState], workers: int = 0) -> Iterable[LoadedBatch]:
        """Return the batch for each state in turn. Worker processes run a few batches ahead, on one shared cache."""
        return DataLoader(
            self,
            batch_size=None,
            sampler=states,
            num_workers=workers,
            pin_memory=torch.cuda.is_available(),
            worker_init_fn=_use_one_core,
            generator=torch.Generator(),  # Without one, the loader would draw from the generator that dropout uses.
        )

    def _collate_targets(self, images: list[TrainingImage]) -> Targets:
        targets = as_targets([image.labels() for image in images], self.augmentation.side)
        if self.with_masks:
            targets = targets._replace(masks=torch.from_numpy(np.stack([image.masks() for image in images])))
        if self.known_classes is not None and not self.known_classes.all():
            is_by_people = np.array([[not image.is_model_labelled] for image in images])
            targets = targets._replace(known_classes=torch.from_numpy(is_by_people | self.known_classes))
        return targets


def _use_one_core(_worker_id: int) -> None:
    cv2.setNumThreads(0)
