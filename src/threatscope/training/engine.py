"""The training loop: steps until the budget is spent, with validation and a checkpoint after each epoch."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import count
from typing import Any

import torch
from torch import distributed, nn
from ultralytics.utils.torch_utils import init_seeds

from threatscope.core.detections import Detections
from threatscope.core.environment import cores
from threatscope.core.errors import TrainingDiverged
from threatscope.core.progress import with_progress
from threatscope.evaluation.average_precision import match_coco
from threatscope.evaluation.predictions import predictions_table
from threatscope.models.build import build_model, build_pretrained_model
from threatscope.models.inference import CUDA_BATCH, detect
from threatscope.models.pretrained import read_pretrained
from threatscope.training.augmentation.training_image import Moment
from threatscope.training.batches import Batch, Batches
from threatscope.training.cache import ImageCache
from threatscope.training.job import Epoch, Job
from threatscope.training.learner import Learner

logger = logging.getLogger(__name__)

WARMUP_STEPS = 50
BAD_STEPS = 10  # In a row. With mixed precision, a single overflow is skipped and harmless.
MOST_WORKERS = 8
MOST_PAUSE = 0.1  # Of an epoch's time, to validate and save. Beyond it, a run by the clock makes its epochs longer.


def first_model(job: Job) -> tuple[nn.Module, float | None]:
    """The network as training starts, and the share of a donor's parameters that it carries."""
    network, classes = job.settings.architecture, job.dataset.info.classes
    if job.pretrained:
        return build_pretrained_model(network, classes, read_pretrained(job.pretrained))
    model = build_model(network, len(classes))
    if job.plan.small_first_boxes:
        model.start_boxes_small()
    return model, None


class Engine:
    def __init__(self, job: Job, cache: ImageCache, rank: int = 0) -> None:
        self.job, self.plan, self.cache, self.rank = job, job.plan, cache, rank
        self.device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
        self.history: list[Epoch] = []
        self.best: dict[str, Any] = {"map50": -1.0}
        self.progress, self.epoch_steps = 0.0, self.plan.epoch_steps

        init_seeds(job.settings.seed, deterministic=self.device.type == "cuda")
        model, self.carried = first_model(job)
        if self.carried:
            self._say(f"carried {self.carried:.0%} of the parameters of {job.settings.weights}")
        self.learner = Learner(model, job, self.device)
        if saved := job.load_checkpoint():
            self.learner.load_state_dict(saved["learner"])
            self.history, self.best = saved["history"], saved["best"]
            self._say(f"continuing after epoch {len(self.history)}")

    def train(self, on_epoch: Callable[[Epoch], None] | None = None) -> None:
        # A CPU's cores are busy with the network, so workers would only take turns with it.
        workers = min(MOST_WORKERS, cores() // self.job.settings.devices) if self.device.type == "cuda" else 0
        moments = (Moment(step, self.progress, list(self.learner.false_alarms)) for step in count(self.learner.steps))
        self.started = time.monotonic() - (self.history[-1]["seconds"] if self.history else 0)
        self.progress = self._measure_progress()
        batches = iter(Batches(self.job, self.cache, self.rank).at(moments, workers))
        while True:
            began, losses, paused = time.monotonic(), self._train_epoch(batches), time.monotonic()
            if self.rank == 0:
                epoch = {"epoch": len(self.history) + 1, "lr": self.learner.lr, **losses, **self._validate()}
                self.history.append(epoch | {"seconds": time.monotonic() - self.started})
                self._save()
                if self.plan.most_steps == math.inf and time.monotonic() - paused > MOST_PAUSE * (paused - began):
                    self.epoch_steps *= 2
                if on_epoch:
                    on_epoch(self.history[-1])
            if self.progress >= 1:
                return

    def _train_epoch(self, batches: Iterator[Batch]) -> dict[str, float]:
        """Returns the mean of each part of the loss."""
        plan, sums, good, bad = self.plan, Counter[str](), 0, 0
        warmup = min(plan.warmup_epochs * plan.epoch_steps or WARMUP_STEPS, plan.most_steps / 4)
        torch.manual_seed(hash((self.job.settings.seed, self.learner.steps, self.rank)))  # For dropout.
        steps = range(int(min(self.epoch_steps, plan.most_steps - self.learner.steps)))
        for _ in steps if self.rank else with_progress(steps, f"Epoch {len(self.history) + 1}", len(steps)):
            # A time budget may end before so many steps.
            warmth = min(1.0, max((self.learner.steps + 1) / warmup, 4 * self.progress))
            parts = self.learner.step(next(batches), self.progress, warmth)
            losses: dict[str, Any] = dict(zip(parts, torch.stack(list(parts.values())).tolist(), strict=True))
            if math.isfinite(sum(losses.values())):
                sums.update(losses)
                good, bad = good + 1, 0
            elif (bad := bad + 1) >= BAD_STEPS:
                raise self._diverged()
            self.progress = self._measure_progress()
            if self.progress >= 1:
                break
        return {name: total / good for name, total in sums.items()}

    def _measure_progress(self) -> float:
        minutes = (time.monotonic() - self.started) / 60
        progress = max(self.learner.steps / self.plan.most_steps, minutes / (self.plan.minutes or math.inf))
        if distributed.is_initialized():  # Clocks differ, and all processes must stop at one step.
            distributed.broadcast(shared := torch.tensor(progress, dtype=torch.float64, device=self.device), 0)
            progress = shared.item()
        return min(1.0, progress)

    def _validate(self) -> dict[str, float]:
        """Scores the averaged weights as `evaluate` will: same preprocessing, same boxes, threat classes only."""
        served, truth = self.learner.served(), self.job.validation_subset
        fused = deepcopy(served)
        fused.fuse_for_inference()
        fused.to(memory_format=torch.channels_last)
        found: list[Detections] = []
        try:
            for rows in truth.images.select("sha256", "width", "height").iter_slices(CUDA_BATCH):
                images = [(self.cache[sha256], (width, height)) for sha256, width, height in rows.iter_rows()]
                found += detect(fused, images, self.plan.image_size)
        except FloatingPointError:
            raise self._diverged() from None
        map50, map50_95 = match_coco(
            truth, predictions_table(truth.images["name"], found, truth.info.classes)
        ).mean_ap()
        if map50 >= self.best["map50"]:
            self.best = {"map50": map50, "epoch": len(self.history) + 1, "weights": self.learner.weights_of(served)}
        return {"val_map50": map50, "val_map50_95": map50_95}

    def _save(self) -> None:
        state = {"history": self.history, "carried": self.carried, "best": self.best}
        self.job.save_checkpoint(state | {"finished": self.progress >= 1, "learner": self.learner.state_dict()})
        epoch = self.history[-1]
        self._say(
            f"epoch {epoch['epoch']}, {self.progress:.0%} done in {epoch['seconds']:.0f} s, "
            f"validation mAP50 {epoch['val_map50']:.3f}"
        )

    def _diverged(self) -> TrainingDiverged:
        return TrainingDiverged(
            f"{self.job.label}: training diverged in epoch {len(self.history) + 1}: its loss or its scores are not "
            f"numbers. Lower train.lr, which is {self.plan.lr}."
        )

    def _say(self, message: str) -> None:
        if self.rank == 0:
            logger.info(f"{self.job.label}: {message}")
