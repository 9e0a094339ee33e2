"""Trains a job to its end, from its checkpoint if it has one, in one process or several."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor, distributed, multiprocessing

from threatscope.core.environment import cores
from threatscope.core.errors import ThreatscopeError
from threatscope.training.cache import ImageCache
from threatscope.training.engine import Engine
from threatscope.training.job import Epoch, Job


@dataclass(frozen=True)
class Trained:
    weights: dict[str, Tensor]  # Of the epoch with the best validation mAP50.
    best_epoch: int
    val_map50: float
    steps: int
    history: list[Epoch]
    carried: float | None


def train(job: Job, on_epoch: Callable[[Epoch], None] | None = None) -> Trained:
    """`on_epoch` may raise to end the run. It is called only when one process trains."""
    state = job.load_checkpoint()
    if not (state and state["finished"]):
        del state
        scratch = job.folder / "engine"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        try:
            hashes = sorted({*job.training.images["sha256"], *job.validation_subset.images["sha256"]})
            cache = ImageCache(scratch / "images.bin", job.shards, hashes, job.plan.image_size)
            if job.settings.devices > 1:
                _in_processes(job, cache, scratch)
            else:
                _fit(job, cache, on_epoch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        state = job.load_checkpoint()
        assert state is not None
    best, steps = state["best"], state["learner"]["steps"]
    return Trained(best["weights"], best["epoch"], best["map50"], steps, state["history"], state["carried"])


def _fit(job: Job, cache: ImageCache, on_epoch: Callable[[Epoch], None] | None = None, rank: int = 0) -> None:
    try:
        Engine(job, cache, rank).train(on_epoch)
    except torch.OutOfMemoryError:
        raise ThreatscopeError(
            f"{job.label}: the GPU's memory is full. Lower train.batch or train.image_size."
        ) from None


def _in_processes(job: Job, cache: ImageCache, scratch: Path) -> None:
    wanted = job.settings.devices
    if 0 < (gpus := torch.cuda.device_count()) < wanted:
        raise ThreatscopeError(f"{job.label}: train.devices is {wanted}, but this machine has {gpus} GPUs.")
    try:
        multiprocessing.spawn(_one_of_several, (job, cache, scratch), wanted)
    except (multiprocessing.ProcessRaisedException, multiprocessing.ProcessExitedException):
        if (scratch / "refusal").is_file():
            raise ThreatscopeError((scratch / "refusal").read_text()) from None
        raise


def _one_of_several(rank: int, job: Job, cache: ImageCache, scratch: Path) -> None:
    count = job.settings.devices
    for library in ("GLOO", "NCCL"):  # All processes are on this machine, so none listens beyond it.
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(max(1, cores() // count))
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    store = distributed.FileStore(str(scratch / "rendezvous"), count)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    # The others wait while the first process validates.
    distributed.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timedelta(hours=3))
    try:
        _fit(job, cache, rank=rank)
    except (ThreatscopeError, OSError) as error:
        (scratch / "refusal").write_text(str(error))
        raise
    distributed.destroy_process_group()
