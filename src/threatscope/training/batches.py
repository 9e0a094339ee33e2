"""The data loader. A batch follows from the seed and the run's state, so any worker process can make it."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from threatscope.models.batch import Targets
from threatscope.training.augmentation.pipeline import Augmentation
from threatscope.training.augmentation.training_image import RunState, TrainingImage
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job


class LoadedBatch(NamedTuple):
    """Augmented images and their labels, on the CPU and not yet normalised."""

    rgb: Tensor  # (B, 3, H, W) bytes, with the channels last in memory
    targets: Targets
    placements: Tensor  # (P, 12): the index of an image in the batch, then one of its `TrainingImage.placements`


class Batches(Dataset):
    """One process's share of each batch of a run, indexed by the run's state."""

    def __init__(self, job: Job, cache: ImageCache, rank: int = 0) -> None:
        self.augmentation = Augmentation(job, cache)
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
        placements = [[index, *placement] for index, image in enumerate(images) for placement in image.placements]
        return LoadedBatch(
            rgb=torch.from_numpy(buffers).permute(0, 3, 1, 2),
            targets=self._collate_targets(images),
            placements=torch.from_numpy(np.array(placements)).float(),
        )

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
        boxes_xyxy = np.concatenate([image.boxes_xyxy for image in images]) / self.augmentation.side
        top_left, bottom_right = np.hsplit(boxes_xyxy, 2)
        boxes_cxcywh = np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])
        image_indices = np.repeat(np.arange(len(images)), [len(image.classes) for image in images])
        return Targets(
            image_indices=torch.from_numpy(image_indices),
            class_ids=torch.from_numpy(np.concatenate([image.classes for image in images])),
            boxes_cxcywh=torch.from_numpy(boxes_cxcywh).float(),
            masks=torch.from_numpy(np.stack([image.masks() for image in images])) if self.with_masks else None,
        )


def _use_one_core(_worker_id: int) -> None:
    cv2.setNumThreads(0)
