"""Trains a job to its end, from its checkpoint if it has one, in one process or several."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from threatscope.training.cache import ImageCache
from threatscope.training.distributed import train_in_processes
from threatscope.training.job import Epoch, Job
from threatscope.training.teaching.checks import check_teaching
from threatscope.training.trainer import run_trainer


@dataclass(frozen=True)
class TrainingResult:
    """A finished run."""

    weights: dict[str, Tensor]  # Of the epoch with the best validation mAP50.
    best_epoch: int
    val_map50: float
    steps: int
    history: list[Epoch]
    carried: float | None  # The share of the pretrained parameters that the model started with.


def train(job: Job, on_epoch: Callable[[Epoch], None] | None = None) -> TrainingResult:
    """Train, and return the best epoch's weights. A job that has finished before is not trained again.

    `on_epoch` gets each epoch's figures, and may raise to end the run. It is called only if one process trains.
    """
    if not _is_finished(job):
        check_teaching(job)
        _train_to_the_end(job, on_epoch)
    checkpoint = job.load_checkpoint()
    assert checkpoint is not None
    best = checkpoint["best"]
    return TrainingResult(
        weights=best["weights"],
        best_epoch=best["epoch"],
        val_map50=best["map50"],
        steps=checkpoint["learner"]["steps"],
        history=checkpoint["history"],
        carried=checkpoint["carried"],
    )


def _is_finished(job: Job) -> bool:
    checkpoint = job.load_checkpoint()
    return checkpoint is not None and checkpoint["finished"]


def _train_to_the_end(job: Job, on_epoch: Callable[[Epoch], None] | None) -> None:
    scratch = job.folder / "engine"
    shutil.rmtree(scratch, ignore_errors=True)  # A run that was killed leaves it behind.
    scratch.mkdir(parents=True)
    try:
        hashes = sorted({*job.training.images["sha256"], *job.validation_subset.images["sha256"]})
        cache = ImageCache(scratch / "images.bin", job.shards, hashes, job.plan.image_size, job.plan.reduced_jpeg)
        if job.settings.devices > 1:
            train_in_processes(job, cache, scratch)
        else:
            run_trainer(job, cache, on_epoch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
