"""A network with its loss, its optimisers and its average: what one training step needs."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from ultralytics.utils.torch_utils import ModelEMA

from threatscope.models.batch import LossSettings
from threatscope.models.batch_norm import recalibrated
from threatscope.training.augmentation.collage import Windows
from threatscope.training.augmentation.training_image import Spot
from threatscope.training.batches import Batch
from threatscope.training.forward import Losses, fast_dtype
from threatscope.training.hard_negatives import worst_false_alarm
from threatscope.training.job import Job
from threatscope.training.optimisers import optimisers

LARGEST_GRADIENT = 10.0
FIRST_MOMENTUM = 0.8  # Of SGD, as its warm-up starts.
KEPT_FALSE_ALARMS = 512
CALIBRATION_BATCHES = 8
SETTLED_STEPS = 200  # Before this, BatchNorm's running statistics still remember their initial values.


class Learner:
    def __init__(self, model: nn.Module, job: Job, device: torch.device) -> None:
        self.plan, self.device, self.steps = job.plan, device, 0
        self.left_out = model.keep_finest_level() if self.plan.finest_level_only else {}
        self.model = model.to(device, memory_format=torch.channels_last).train()
        self.average = ModelEMA(model, self.plan.average)

        about = job.dataset.info
        context_ids = [about.classes.index(name) for name in about.context]
        model.configure_loss(LossSettings(self.plan.class_gain, self.plan.overlap_power, context_ids))

        dtype = fast_dtype(device) if model.traits.half_precision else torch.float32
        self.losses: nn.Module = Losses(model, dtype)
        if distributed.is_initialized():
            self.losses = nn.parallel.DistributedDataParallel(self.losses, find_unused_parameters=True)
        elif device.type == "cuda" and not self.plan.accumulate_to and model.traits.cuda_graphs:
            self.losses.record(self.plan.batch, self.plan.canvas)
        self.optimisers = optimisers(model, self.plan, dtype)
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self.devices, self.waiting = job.settings.devices, 0
        self.recent: deque[Tensor] = deque(maxlen=CALIBRATION_BATCHES)
        self.mining = isinstance(self.plan.augmentation, Windows) and self.plan.augmentation.mined > 0
        self.false_alarms: deque[Spot] = deque(maxlen=KEPT_FALSE_ALARMS)

    def step(self, batch: Batch, progress: float, warmth: float) -> dict[str, Tensor]:
        """`progress` is the share of the run that is done, and `warmth` that of the warm-up."""
        self._follow_schedule(progress, warmth)
        on_device = {name: values.to(self.device, non_blocking=True) for name, values in batch.items()}
        self.recent.append(on_device["img"])
        total, parts, scores = self.losses(on_device | {"img": on_device["img"] / 255})
        if self.mining and (spot := worst_false_alarm(batch, scores.cpu().numpy())):
            self.false_alarms.append(spot)
        self.scaler.scale(total.sum() * self.devices).backward()  # DDP takes the mean, and the loss is a sum.
        self.steps, self.waiting = self.steps + 1, self.waiting + 1
        wanted = (self.plan.accumulate_to or 0) / self.plan.batch
        if self.waiting >= round(1 + warmth * (wanted - 1)):
            self._update()
        return parts

    def served(self) -> nn.Module:
        """The averaged weights, ready to predict."""
        if (
            any(isinstance(layer, nn.Dropout) and layer.p for layer in self.model.modules())
            or self.steps < SETTLED_STEPS
        ):
            return recalibrated(self.average.ema, (images / 255 for images in self.recent))
        return self.average.ema

    def weights_of(self, served: nn.Module) -> dict[str, Tensor]:
        return {name: tensor.cpu().clone() for name, tensor in (self.left_out | served.state_dict()).items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "model": self.model.state_dict(),
            "average": self.average.ema.state_dict(),
            "updates": self.average.updates,
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "scaler": self.scaler.state_dict(),
            "false_alarms": list(self.false_alarms),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.average.updates = state["steps"], state["updates"]
        self.false_alarms.extend(state["false_alarms"])
        self.model.load_state_dict(state["model"])
        self.average.ema.load_state_dict(state["average"])
        for optimiser, own in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(own)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    @property
    def lr(self) -> float:
        return float(self.optimisers[-1].param_groups[0]["lr"])

    def _follow_schedule(self, progress: float, warmth: float) -> None:
        """Ultralytics' warm-up and linear decay, by step instead of by epoch, so that they fit any budget."""
        share = 1 - progress * (1 - self.plan.final_lr_share)
        for group in (group for optimiser in self.optimisers for group in optimiser.param_groups):
            group["lr"] = float(np.interp(warmth, (0, 1), (group["first_lr"], group["peak_lr"] * share)))
            if "momentum" in group:
                group["momentum"] = FIRST_MOMENTUM + warmth * (self.plan.momentum - FIRST_MOMENTUM)
        self.model.set_progress(progress)

    def _update(self) -> None:
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(self.model.parameters(), LARGEST_GRADIENT, foreach=True)
        for optimiser in self.optimisers:
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        self.average.update(self.model)
        self.waiting = 0
