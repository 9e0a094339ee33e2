"""The training loop: steps until the budget is spent, with validation and a checkpoint after each epoch."""

import logging
import math
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import distributed

from threatscope.core.detections import Detections
from threatscope.core.environment import cores
from threatscope.core.errors import ThreatscopeError, TrainingDiverged
from threatscope.core.progress import with_progress
from threatscope.evaluation.average_precision import match_coco
from threatscope.evaluation.predictions import predictions_table
from threatscope.models.build import build_model, build_pretrained_model
from threatscope.models.inference import CUDA_BATCH, detect
from threatscope.models.pretrained import read_pretrained
from threatscope.models.protocol import Model
from threatscope.training.augmentation.training_image import RunState
from threatscope.training.batches import Batches, LoadedBatch
from threatscope.training.cache import ImageCache
from threatscope.training.job import Epoch, Job
from threatscope.training.learner import BATCH_NORM_BATCHES, Learner
from threatscope.training.teaching.teacher import Teacher
from threatscope.training.teaching.unlabelled import ModelLabels
from threatscope.training.threads import ThreadTuner
from threatscope.user_code.loading import explain_errors

logger = logging.getLogger(__name__)

WARMUP_STEPS = 50  # For a plan that gives no epochs of warm-up.
MAX_WARMUP_SHARE = 0.25  # Of the run.
MAX_BAD_STEPS = 10  # Steps in a row whose loss is not finite. In mixed precision, one overflow is skipped and harmless.
MAX_LOADER_WORKERS = 8
# A run by the clock doubles its epochs' length if validating and saving take more than this share of an epoch's time.
MAX_PAUSE_SHARE = 0.1


def run_trainer(job: Job, cache: ImageCache, on_epoch: Callable[[Epoch], None] | None = None, rank: int = 0) -> None:
    """Run this process's `Trainer` to its end. A full GPU becomes an error that says what to do."""
    try:
        with explain_errors(job.settings.architecture.code, only_in_its_files=True, unless=torch.OutOfMemoryError):
            trainer = Trainer(job, cache, rank)
            with trainer.threads:
                trainer.train(on_epoch)
    except torch.OutOfMemoryError:
        raise ThreatscopeError(
            f"{job.label}: the GPU's memory is full. Lower train.batch or train.image_size."
        ) from None


def initial_model(job: Job) -> tuple[Model, float | None]:
    """Return the model as training starts, and the share of the pretrained parameters that it took, if any."""
    network = job.settings.architecture
    classes = job.dataset.info.classes
    if job.pretrained:
        model, carried = build_pretrained_model(network, classes, read_pretrained(job.pretrained))
    else:
        model, carried = build_model(network, len(classes)), None
    head_is_untrained = not job.pretrained or job.settings.starts_from_backbone_only
    if job.plan.small_first_boxes and head_is_untrained:
        model.start_boxes_small()
    return model, carried


class Trainer:
    """One process of a training run. Of several, only the one of rank 0 validates, saves and logs."""

    def __init__(self, job: Job, cache: ImageCache, rank: int = 0) -> None:
        self.job = job
        self.plan = job.plan
        self.cache = cache
        self.rank = rank
        self.device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
        self.history: list[Epoch] = []
        self.best: dict[str, Any] = {"map50": -1.0}  # The best epoch's validation mAP50, number and weights.
        self.progress = 0.0  # The share of the budget that is spent.
        self.epoch_steps = self.plan.epoch_steps
        # A run by the clock cannot be repeated exactly anyway, so only there may the number of threads change.
        self.threads = ThreadTuner(self.device, may_drop_threads=self.plan.max_steps == math.inf)

        _seed_everything(job.settings.seed, on_gpu=self.device.type == "cuda")
        model, self.carried = initial_model(job)
        if self.carried:
            self._log(
                f"carried {self.carried:.0%} of the parameters of {job.settings.weights or job.settings.backbone}"
            )
        self.learner = Learner(model, job, self.device)
        self.model_labels = ModelLabels(job) if job.unlabelled else None
        if checkpoint := job.load_checkpoint():
            if self.model_labels:
                self.model_labels.load_state_dict(checkpoint["model_labels"])
                self._share_model_labels(self.model_labels)
            self.learner.load_state_dict(checkpoint["learner"])
            self.history = checkpoint["history"]
            self.best = checkpoint["best"]
            self._log(f"continuing after epoch {len(self.history)}")

    def train(self, on_epoch: Callable[[Epoch], None] | None = None) -> None:
        """Train until the budget is spent. The result is in the job's checkpoint."""
        self.started = time.monotonic() - (self.history[-1]["seconds"] if self.history else 0)
        self.progress = self._measure_progress()
        self.batches = self._load_batches()
        while True:
            epoch_started = time.monotonic()
            losses = self._train_epoch()
            if self.rank == 0:
                self._finish_epoch(losses, training_seconds=time.monotonic() - epoch_started)
                if on_epoch:
                    on_epoch(self.history[-1])
            if self.progress >= 1:
                return

    def _load_batches(self) -> Iterator[LoadedBatch]:
        # A CPU's cores are busy with the network, so workers would only take turns with it.
        workers = min(MAX_LOADER_WORKERS, cores() // self.job.settings.devices) if self.device.type == "cuda" else 0
        # The generator is lazy, so each state has the progress of the moment when it is asked for.
        states = (RunState(step, self.progress) for step in count(self.learner.steps))
        model_labelled = self.model_labels.source_images(self.cache) if self.model_labels else []
        known_classes = self.learner.teacher.known_classes if self.learner.teacher else None
        return iter(Batches(self.job, self.cache, self.rank, model_labelled, known_classes).load(states, workers))

    def _label_images(self, model_labels: ModelLabels) -> None:
        """Label the unlabelled images in the first process, and load batches with their labels from now on."""
        if self.rank == 0:
            model_labels.renew(self.learner.teacher or self._student_as_teacher(), self.progress, self._share_of_time)
        self._share_model_labels(model_labels)
        self.progress = self._measure_progress()
        self.batches = self._load_batches()

    def _student_as_teacher(self) -> Teacher:
        # A checkpoint does not hold the latest batches, so BatchNorm gets some that a resumed run can make too.
        batches = Batches(self.job, self.cache)
        images = (batches[RunState(step)].rgb for step in range(BATCH_NORM_BATCHES))
        return Teacher.from_student(self.learner.labelling_model(images), self.job)

    def _share_model_labels(self, model_labels: ModelLabels) -> None:
        """Cache the model-labelled images, and give every process the first one's labels and cache."""
        if self.rank == 0:
            model_labels.add_to_cache(self.cache)
        if distributed.is_initialized():
            shared: list[Any] = [model_labels.state_dict(), self.cache]
            distributed.broadcast_object_list(shared, 0)
            model_labels.load_state_dict(shared[0])
            self.cache = shared[1]

    def _train_epoch(self) -> dict[str, float]:
        """Run one epoch's steps, and return the mean of each part of the loss."""
        # Dropout is seeded by the step, so that a resumed run draws what an unbroken one would.
        torch.manual_seed(hash((self.job.settings.seed, self.learner.steps, self.rank)))
        sums: dict[str, float] = defaultdict(float)
        good_steps = 0
        bad_steps_in_a_row = 0
        for _ in self.threads.paced(self._steps_of_epoch()):
            if self.model_labels and self.model_labels.are_due(self.progress):
                self._label_images(self.model_labels)
            parts = self.learner.step(next(self.batches), self.progress, self._warmup_progress())
            values = torch.stack(list(parts.values())).tolist()  # One transfer from the GPU for all parts.
            if math.isfinite(sum(values)):
                for name, value in zip(parts, values, strict=True):
                    sums[name] += value
                good_steps += 1
                bad_steps_in_a_row = 0
            else:
                bad_steps_in_a_row += 1
                if bad_steps_in_a_row >= MAX_BAD_STEPS:
                    raise self._divergence_error()
            self.progress = self._measure_progress()
            if self.progress >= 1:
                break
        return {name: total / good_steps for name, total in sums.items()}

    def _steps_of_epoch(self) -> Iterable[int]:
        steps = range(int(min(self.epoch_steps, self.plan.max_steps - self.learner.steps)))
        if self.rank != 0:
            return steps
        return with_progress(steps, f"Epoch {len(self.history) + 1}", len(steps))

    def _warmup_progress(self) -> float:
        """Return the share of the warm-up that the next step completes."""
        plan = self.plan
        warmup_steps = min(plan.warmup_epochs * plan.epoch_steps or WARMUP_STEPS, plan.max_steps * MAX_WARMUP_SHARE)
        by_steps = (self.learner.steps + 1) / warmup_steps
        by_budget = self.progress / MAX_WARMUP_SHARE  # A budget of minutes may end before that many steps.
        return min(1.0, max(by_steps, by_budget))

    def _measure_progress(self) -> float:
        """Return the share that is spent of the steps or of the minutes, whichever is greater."""
        progress = max(self.learner.steps / self.plan.max_steps, self._share_of_time())
        if distributed.is_initialized():  # Clocks differ, and all processes must stop at the same step.
            shared = torch.tensor(progress, dtype=torch.float64, device=self.device)
            distributed.broadcast(shared, 0)
            progress = shared.item()
        return min(1.0, progress)

    def _share_of_time(self) -> float:
        """Return the share that is spent of the minutes, or 0 if the budget has none."""
        return (time.monotonic() - self.started) / 60 / (self.plan.minutes or math.inf)

    def _finish_epoch(self, losses: dict[str, float], training_seconds: float) -> None:
        """Validate, add the epoch to the history, and save a checkpoint."""
        pause_started = time.monotonic()
        epoch = {"epoch": len(self.history) + 1, "lr": self.learner.lr, **losses, **self._validate()}
        epoch["seconds"] = time.monotonic() - self.started
        if self.model_labels:
            epoch["model_labelled_images"] = self.model_labels.images_used
        self.history.append(epoch)
        self.job.save_checkpoint(
            {
                "history": self.history,
                "carried": self.carried,
                "best": self.best,
                "finished": self.progress >= 1,
                "learner": self.learner.state_dict(),
                "model_labels": self.model_labels.state_dict() if self.model_labels else None,
            }
        )
        self._log(
            f"epoch {epoch['epoch']}, {self.progress:.0%} done in {epoch['seconds']:.0f} s, "
            f"validation mAP50 {epoch['val_map50']:.3f}"
        )
        runs_by_the_clock = self.plan.max_steps == math.inf
        if runs_by_the_clock and time.monotonic() - pause_started > MAX_PAUSE_SHARE * training_seconds:
            self.epoch_steps *= 2

    def _validate(self) -> dict[str, float]:
        """Score the averaged weights as `evaluate` will, and keep them if they are the best so far."""
        model = self.learner.averaged_model()
        truth = self.job.validation_subset
        predictions = predictions_table(truth.images["name"], self._detect_on_validation(model), truth.info.classes)
        map50, map50_95 = match_coco(truth, predictions).mean_ap()
        if map50 >= self.best["map50"]:
            weights = self.learner.complete_weights(model)
            self.best = {"map50": map50, "epoch": len(self.history) + 1, "weights": weights}
        return {"val_map50": map50, "val_map50_95": map50_95}

    def _detect_on_validation(self, model: Model) -> list[Detections]:
        fused = deepcopy(model)
        fused.fuse_for_inference()
        fused.to(memory_format=torch.channels_last)
        detections: list[Detections] = []
        try:
            for rows in self.job.validation_subset.images.select("sha256", "width", "height").iter_slices(CUDA_BATCH):
                images = [(self.cache[sha256], (width, height)) for sha256, width, height in rows.iter_rows()]
                detections += detect(fused, images, self.plan.image_size, self.plan.crop_margin)
        except FloatingPointError:
            raise self._divergence_error() from None
        return detections

    def _divergence_error(self) -> TrainingDiverged:
        return TrainingDiverged(
            f"{self.job.label}: training diverged in epoch {len(self.history) + 1}: its loss or its scores are not "
            f"numbers. Lower train.lr, which is {self.plan.lr}."
        )

    def _log(self, message: str) -> None:
        if self.rank == 0:
            logger.info(f"{self.job.label}: {message}")


def _seed_everything(seed: int, on_gpu: bool) -> None:
    """Make a run repeatable. A CPU's kernels are deterministic as they are, and a GPU's must be told to be."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(on_gpu, warn_only=on_gpu)
    torch.backends.cudnn.deterministic = on_gpu
    if on_gpu:
        torch.utils.deterministic.fill_uninitialized_memory = False  # It would cost a kernel for every new tensor.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
