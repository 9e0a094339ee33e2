"""One training step, and all that it changes: the model, its optimisers and its averaged weights."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from threatscope.models.batch import Batch, LossSettings
from threatscope.models.batch_norm import recalibrate_batch_norm
from threatscope.models.protocol import Model
from threatscope.training.batches import LoadedBatch
from threatscope.training.forward import LossModule, fastest_dtype
from threatscope.training.job import Job
from threatscope.training.optimisers import build_optimisers, freeze_backbone_parts
from threatscope.training.teaching.teacher import Teacher
from threatscope.training.weight_average import LongAverage, WeightAverage

MAX_GRADIENT_NORM = 10.0
FIRST_MOMENTUM = 0.8  # SGD's momentum as its warm-up starts.
BATCH_NORM_BATCHES = 8  # BatchNorm's statistics are measured again on this many of the latest batches.
SETTLED_STEPS = 200  # Before this, BatchNorm's running statistics still remember their initial values.


class Learner:
    """Trains a model one batch at a time. The `Trainer` decides for how long."""

    def __init__(self, model: Model, job: Job, device: torch.device) -> None:
        self.plan = plan = job.plan
        self.device = device
        self.device_count = job.settings.devices
        self.steps = 0
        self.accumulated_steps = 0  # The steps whose gradients wait for an update.

        self.untrained_weights = model.keep_finest_level() if plan.finest_level_only else {}
        freeze_backbone_parts(model, plan)
        self.model = model.to(device, memory_format=torch.channels_last).train()
        self.average = WeightAverage(model, plan.average)
        # It labels the unlabelled images if no teacher does.
        self.long_average = LongAverage(model, plan.average) if job.unlabelled and not job.teacher else None

        info = job.dataset.info
        context_ids = [info.classes.index(name) for name in info.context]
        model.configure_loss(LossSettings(plan.class_gain, plan.overlap_power, context_ids))
        dtype = fastest_dtype(device) if model.traits.half_precision else torch.float32
        self.loss_module = self._build_loss_module(dtype)
        self.optimisers = build_optimisers(model, plan, dtype)
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

        self.teacher = Teacher.from_bundle(job) if job.teacher else None

        self.recent_images: deque[Tensor] = deque(maxlen=BATCH_NORM_BATCHES)

    def step(self, batch: LoadedBatch, progress: float, warmup_progress: float) -> dict[str, Tensor]:
        """Learn from a batch, and return its loss's parts. The shares done of the run and the warm-up set the rate."""
        self._follow_schedule(progress, warmup_progress)
        rgb = batch.rgb.to(self.device, non_blocking=True)
        self.recent_images.append(rgb)
        teacher_targets = self.teacher.label_batch(batch.rgb) if self.teacher else None
        if teacher_targets:
            teacher_targets = teacher_targets.to(self.device)
        loss = self.loss_module(Batch(self.model.normalise(rgb), batch.targets.to(self.device)), teacher_targets)

        # DistributedDataParallel takes the mean of the devices' gradients, and their sum is wanted.
        self.scaler.scale(loss.total * self.device_count).backward()
        self.steps += 1
        self.accumulated_steps += 1
        steps_per_update = (self.plan.accumulate_to or 0) / self.plan.batch
        # The accumulation grows from one step to its full length during the warm-up.
        if self.accumulated_steps >= round(1 + warmup_progress * (steps_per_update - 1)):
            self._update_weights()
        return loss.parts

    def averaged_model(self) -> Model:
        """Return the model with the averaged weights, ready to predict. Do not change it."""
        has_dropout = any(isinstance(layer, nn.Dropout) and layer.p > 0 for layer in self.model.modules())
        if has_dropout or self.steps < SETTLED_STEPS:
            return recalibrate_batch_norm(self.average.model, map(self.model.normalise, self.recent_images))
        return self.average.model

    def labelling_model(self, batches: Iterable[Tensor]) -> Model:
        """Return a copy of the long average, with BatchNorm's statistics measured on `batches` of RGB bytes."""
        assert self.long_average is not None
        images = (self.model.normalise(rgb.to(self.device)) for rgb in batches)
        return recalibrate_batch_norm(self.long_average.model, images)

    def complete_weights(self, averaged_model: Model) -> dict[str, Tensor]:
        """Return a CPU copy of a model's weights, together with those of the levels that are left out of training."""
        weights = self.untrained_weights | averaged_model.state_dict()
        return {name: tensor.cpu().clone() for name, tensor in weights.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for training to continue."""
        return {
            "steps": self.steps,
            "model": self.model.state_dict(),
            "average": self.average.model.state_dict(),
            "long_average": self.long_average.model.state_dict() if self.long_average else None,
            "updates": self.average.updates,
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from what `state_dict` returned."""
        self.steps = state["steps"]
        self.model.load_state_dict(state["model"])
        self.average.model.load_state_dict(state["average"])
        self.average.updates = state["updates"]
        if self.long_average:
            self.long_average.model.load_state_dict(state["long_average"])
            self.long_average.updates = state["updates"]
        for optimiser, optimiser_state in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(optimiser_state)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    @property
    def lr(self) -> float:
        """The present learning rate of the main weights."""
        return float(self.optimisers[-1].param_groups[0]["lr"])

    def _build_loss_module(self, dtype: torch.dtype) -> nn.Module:
        module = LossModule(self.model, dtype)
        if distributed.is_initialized():
            return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
        if self.device.type == "cuda" and self.model.traits.cuda_graphs and not self.plan.accumulate_to:
            module.record_cuda_graphs(self.plan.batch, self.plan.training_image_size)
        return module

    def _follow_schedule(self, progress: float, warmup_progress: float) -> None:
        """Apply a linear warm-up and a linear decay. They go by step, not by epoch, so that they fit any budget."""
        decayed_share = 1 - progress * (1 - self.plan.final_lr_share)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                warm_lr = group["peak_lr"] * decayed_share
                group["lr"] = float(np.interp(warmup_progress, (0, 1), (group["first_lr"], warm_lr)))
                if "momentum" in group:
                    group["momentum"] = FIRST_MOMENTUM + warmup_progress * (self.plan.momentum - FIRST_MOMENTUM)
        self.model.set_progress(progress)

    def _update_weights(self) -> None:
        """Clip the accumulated gradients, step the optimisers, and update the average."""
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM, foreach=True)
        for optimiser in self.optimisers:
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        self.average.update()
        if self.long_average:
            self.long_average.update()
        self.accumulated_steps = 0
