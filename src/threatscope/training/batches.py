"""Batches for Ultralytics' losses. Each follows from the seed and its moment, so any worker can make it."""

from collections.abc import Iterable

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from threatscope.training.augmentation.collage import WindowPainter, Windows
from threatscope.training.augmentation.mosaic import MosaicPainter
from threatscope.training.augmentation.training_image import Moment, labelled
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job

Batch = dict[str, Tensor]


class Batches(Dataset):
    def __init__(self, job: Job, cache: ImageCache, rank: int = 0) -> None:
        plan, settings = job.plan, job.settings
        self.seed, self.masks, self.size = settings.seed, job.traits.interface.has_masks, plan.batch
        self.places = range(rank, plan.batch, settings.devices)
        self.painter: WindowPainter | MosaicPainter
        if isinstance(plan.augmentation, Windows):  # A window shows too little of a person to learn one from.
            images = labelled(job.training, cache, context=False, masks=self.masks)
            self.painter = WindowPainter(plan.augmentation, images, cache, plan.canvas)
        else:
            images = labelled(job.training, cache, context=True, masks=self.masks)
            self.painter = MosaicPainter(plan.augmentation, images, cache, plan.canvas, self.seed)

    def __getitem__(self, moment: Moment) -> Batch:
        """`img` is (B, 3, H, W) bytes, with the channels last in memory. `bboxes` are centres and sizes, in shares."""
        side = self.painter.side
        pictures = np.empty((len(self.places), side, side, 3), np.uint8)
        numbers = [moment.step * self.size + place for place in self.places]
        canvases = [
            self.painter.paint(rgb, number, moment, np.random.default_rng([self.seed, number, 1]))
            for rgb, number in zip(pictures, numbers, strict=True)
        ]
        low, high = np.hsplit(np.concatenate([canvas.boxes_xyxy for canvas in canvases]) / side, 2)
        labels = {
            "batch_idx": np.repeat(np.arange(len(canvases)), [len(canvas.classes) for canvas in canvases]),
            "cls": np.concatenate([canvas.classes for canvas in canvases])[:, None],
            "bboxes": np.hstack([(low + high) / 2, high - low]),
            "parts": np.array([[place, *part] for place, canvas in enumerate(canvases) for part in canvas.parts]),
        }
        if self.masks:
            labels["masks"] = np.stack([canvas.masks() for canvas in canvases])
        batch = {name: torch.from_numpy(values).float() for name, values in labels.items()}
        return batch | {"img": torch.from_numpy(pictures).permute(0, 3, 1, 2)}

    def at(self, moments: Iterable[Moment], workers: int = 0) -> Iterable[Batch]:
        """Workers run a few batches ahead. They all map the one cache file."""
        return DataLoader(
            self,
            batch_size=None,
            sampler=moments,
            num_workers=workers,
            pin_memory=torch.cuda.is_available(),
            worker_init_fn=_use_one_core,
            generator=torch.Generator(),  # It would draw from the generator that dropout uses.
        )


def _use_one_core(_: int) -> None:
    cv2.setNumThreads(0)
