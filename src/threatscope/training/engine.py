"""Ultralytics' training loop, with our data, schedule, validation and checkpoints in its override points."""

import math
import time
from collections import deque
from collections.abc import Callable
from copy import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, distributed, nn
from ultralytics.data import build_dataloader
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.utils import RANK, SETTINGS
from ultralytics.utils.loss import E2ELoss
from ultralytics.utils.torch_utils import unwrap_model

from threatscope.environment import cores
from threatscope.errors import TrainingDiverged
from threatscope.evaluation.precision import match
from threatscope.evaluation.predictions import Found, predictions_table
from threatscope.inference.torch_runtime import predict
from threatscope.nn.batch_norm import recalibrated
from threatscope.nn.networks import build
from threatscope.progress import say
from threatscope.training.cache import ImageCache
from threatscope.training.donors import build_from, read_donor
from threatscope.training.images import TrainingImages
from threatscope.training.job import Epoch, Job

OPEN_ENDED = 100_000  # Epochs, when steps or minutes end the run.
WARMUP_STEPS = 50
MOSAIC_UNTIL = 0.9  # Of the run. The rest sees images as they will be served.
VALIDATION_SHARE = 0.1  # Of a time budget, at most.
BAD_STEPS = 10  # In a row. With mixed precision, a single overflow is skipped and harmless.
CALIBRATION_BATCHES = 8
SETTLED_STEPS = 200  # Before this, BatchNorm's running statistics still remember their initial values.
_INTEGRATIONS = ("sync", "clearml", "comet", "dvc", "mlflow", "raytune", "tensorboard", "wandb")


class Engine(BaseTrainer):
    def __init__(self, job: Job, cache: ImageCache, on_epoch: Callable[[Epoch], None] | None = None) -> None:
        self.job, self.cache, self.on_epoch = job, cache, on_epoch
        self.resumed = job.load_checkpoint() or {}
        self.history: list[Epoch] = self.resumed.get("history", [])
        self.best_epoch: dict[str, Any] = self.resumed.get("best", {"map50": -1.0})
        self.steps: int = self.resumed.get("steps", 0)
        self.validating_seconds: float = self.resumed.get("validating_seconds", 0.0)
        self.carried: float | None = None
        self.progress, self.bad_steps = 0.0, 0
        self.recent: deque[Tensor] = deque(maxlen=CALIBRATION_BATCHES)

        if any(SETTINGS[name] for name in _INTEGRATIONS):
            SETTINGS.update(dict.fromkeys(_INTEGRATIONS, False))
        threads = torch.get_num_threads()
        super().__init__(overrides=self._arguments())
        torch.set_num_threads(threads)  # Choosing the device took one away.
        self.callbacks = {
            "on_train_start": [Engine._start_clock],
            "on_train_batch_start": [Engine._follow_schedule],
            "on_train_batch_end": [Engine._count_step],
        }

    def _arguments(self) -> dict[str, Any]:
        plan, settings = self.job.plan, self.job.settings
        return plan.augmentation | {
            "model": "none",
            "task": "segment" if settings.architecture.segment else "detect",
            "save_dir": str(self.job.folder / "engine"),
            "device": str(max(RANK, 0)) if torch.cuda.is_available() else "cpu",
            "workers": min(8, cores() // settings.devices),
            "seed": settings.seed + 1000 * len(self.history),  # A resumed run must not replay its first epoch.
            "epochs": plan.epochs or OPEN_ENDED,
            "patience": 0,
            "imgsz": plan.image_size,
            "batch": plan.batch,
            "nbs": plan.accumulate_to or plan.batch,
            "optimizer": plan.optimizer,
            "lr0": plan.lr,
            "lrf": plan.final_lr_share,
            "momentum": plan.momentum,
            "weight_decay": plan.weight_decay,
            "warmup_epochs": plan.warmup_epochs or 0,
            "warmup_bias_lr": 0.1 if plan.optimizer == "SGD" else 0.0,
            "close_mosaic": 0,
            "amp": False,  # Its check downloads a model. `_setup_train` turns mixed precision on.
            "plots": False,
        }

    # Data and model

    def get_dataset(self) -> dict[str, Any]:
        return {"train": "train", "val": "val"}

    def get_dataloader(self, split: str, batch_size: int, rank: int, mode: str) -> Any:
        if mode == "val":
            return SimpleNamespace(dataset=self.job.validation.images)
        images = TrainingImages(self.job.training, self.cache, self.job.plan.crop, self.args)
        # A last batch of one image would break BatchNorm.
        return build_dataloader(images, batch_size, self.args.workers, rank=rank, drop_last=True, device=self.device)

    def preprocess_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch |= {
            key: value.to(self.device, non_blocking=True) for key, value in batch.items() if torch.is_tensor(value)
        }
        self.recent.append(batch["img"].contiguous(memory_format=torch.channels_last))
        return batch | {"img": self.recent[-1].float() / 255}

    def setup_model(self) -> None:
        network, classes = self.job.settings.architecture, self.job.dataset.about.classes
        if self.job.donor:
            self.model, self.carried = build_from(read_donor(self.job.donor), network, classes)
            self._say(f"carried {self.carried:.0%} of the parameters of {self.job.settings.weights}")
        else:
            self.model = build(network, len(classes))
        self.model.to(memory_format=torch.channels_last)

    def set_model_attributes(self) -> None:
        about = self.job.dataset.about
        self.model.args = self.args
        self.model.context_ids = [about.classes.index(name) for name in about.context]

    def _build_train_pipeline(self) -> None:
        if self.batch_size != self.job.plan.batch:  # Ultralytics halves it quietly when a GPU is full.
            raise torch.OutOfMemoryError
        # Ultralytics' own wrapping works on GPUs only, and its launcher deletes the run's folder.
        if distributed.is_initialized():
            self.world_size = distributed.get_world_size()
            self.model = nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=True)
        super()._build_train_pipeline()
        for group in self.optimizer.param_groups:
            group["fused"] = True  # On a CPU, stepping GEMA's many small tensors one by one is slow.

    def _setup_train(self) -> None:
        super()._setup_train()
        self.amp = self.device.type == "cuda"
        self.scaler = torch.amp.GradScaler("cuda", enabled=self.amp)
        if self.resumed.get("scaler"):
            self.scaler.load_state_dict(self.resumed["scaler"])

    # Schedule

    @property
    def planned_steps(self) -> float:
        plan = self.job.plan
        return min(plan.steps or math.inf, (plan.epochs or math.inf) * len(self.train_loader))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def _start_clock(self) -> None:
        self.started = time.monotonic() - (self.history[-1]["seconds"] if self.history else 0)
        self._measure_progress()

    def _get_warmup_iterations(self, batches: int) -> int:
        wanted = self.args.warmup_epochs * batches if self.job.plan.warmup_epochs else WARMUP_STEPS
        return round(min(wanted, self.planned_steps / 4))

    def _follow_schedule(self) -> None:
        """Ultralytics' linear decay, by step instead of by epoch, so that it fits any budget."""
        share = 1 - self.progress * (1 - self.args.lrf)
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * share
        # YOLOv10 and YOLO26 shift their loss to the head that is served. Ultralytics does that by epoch too.
        if isinstance(loss := getattr(unwrap_model(self.model), "criterion", None), E2ELoss):
            loss.o2m = loss.o2m_copy + self.progress * (loss.final_o2m - loss.o2m_copy)
            loss.o2o = loss.total - loss.o2m

    def _measure_progress(self) -> None:
        minutes = self.job.plan.minutes or math.inf
        progress = torch.tensor(max(self.steps / self.planned_steps, self.seconds / 60 / minutes), dtype=torch.float64)
        if distributed.is_initialized():  # Clocks differ, and all processes must stop at one step.
            distributed.broadcast(progress := progress.to(self.device), 0)
        self.progress = min(1.0, progress.item())

    def _count_step(self) -> None:
        self.steps += 1
        self.bad_steps = 0 if self.loss.isfinite() else self.bad_steps + 1
        if self.bad_steps >= BAD_STEPS:
            raise self._diverged()
        self._measure_progress()
        self.stop = self.progress >= 1

    def _model_train(self) -> None:
        super()._model_train()
        if self.args.mosaic and self.progress >= MOSAIC_UNTIL:
            self.train_loader.dataset.close_mosaic(copy(self.args))
            self.train_loader.reset()
            self.args.mosaic = 0.0

    def _diverged(self) -> TrainingDiverged:
        return TrainingDiverged(
            f"{self.job.label}: training diverged in epoch {self.epoch + 1}: its loss or its scores are not numbers. "
            f"Lower train.lr, which is {self.job.plan.lr}."
        )

    # Validation and checkpoints

    def get_validator(self) -> Any:
        return SimpleNamespace(metrics=SimpleNamespace(keys=[]))

    def validate(self) -> tuple[dict[str, float], float]:
        """Scores the averaged weights as `evaluate` will: same preprocessing, same boxes, threat classes only."""
        hurried = self.job.plan.minutes and self.validating_seconds > VALIDATION_SHARE * self.seconds
        if RANK > 0 or (hurried and not self.stop):
            return {}, 0.0
        started, truth, model = time.monotonic(), self.job.validation, self.ema.ema
        if self.job.settings.architecture.dropout or self.steps < SETTLED_STEPS:
            model = recalibrated(model, (images.float() / 255 for images in self.recent))
        found: list[Found] = []
        try:
            for rows in truth.images.select("sha256", "width", "height").iter_slices(self.batch_size):
                images = [(self.cache[sha256], (w, h)) for sha256, w, h in rows.iter_rows()]
                found += predict(model, images, self.job.plan.image_size)
        except FloatingPointError:
            raise self._diverged() from None
        map50, map50_95 = match(truth, predictions_table(truth.images["name"], found, truth.about.classes)).mean_ap()
        if map50 >= self.best_epoch["map50"]:
            weights = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
            self.best_epoch = {"map50": map50, "epoch": self.epoch + 1, "weights": weights}
        self.validating_seconds += time.monotonic() - started
        return {"val_map50": map50, "val_map50_95": map50_95}, map50

    def _handle_nan_recovery(self, epoch: int) -> bool:
        return False  # Repeating the epoch, as Ultralytics would, diverges again.

    def save_metrics(self, metrics: dict[str, float]) -> None:
        losses = {name: float(value) for name, value in self.tloss.items() if value.isfinite()}
        lr = self.optimizer.param_groups[-1]["lr"]
        self.history.append({"epoch": self.epoch + 1, "seconds": self.seconds, "lr": lr, **losses, **self.metrics})

    def save_model(self) -> None:
        self.job.save_checkpoint(
            {
                "finished": bool(self.stop),
                "history": self.history,
                "steps": self.steps,
                "validating_seconds": self.validating_seconds,
                "carried": self.carried,
                "best": self.best_epoch,
                "model": unwrap_model(self.model).state_dict(),
                "average": self.ema.ema.state_dict(),
                "optimizer": self.optimizer.state_dict(),
                "updates": self.ema.updates,
                "scaler": self.scaler.state_dict(),
            }
        )
        epoch = self.history[-1]
        score = f", validation mAP50 {epoch['val_map50']:.3f}" if "val_map50" in epoch else ""
        self._say(f"epoch {epoch['epoch']}, {self.progress:.0%} done in {self.seconds:.0f} s{score}")
        if self.on_epoch:
            self.on_epoch(epoch)

    def resume_training(self, _: None) -> None:
        if not self.resumed:
            return
        model = unwrap_model(self.model)
        model.load_state_dict(self.resumed.pop("model"))
        self.ema.ema.load_state_dict(self.resumed.pop("average"))
        self.optimizer.load_state_dict(self.resumed.pop("optimizer"))
        self.ema.updates, self.start_epoch = self.resumed["updates"], len(self.history)
        self._say(f"continuing after epoch {self.start_epoch}")

    def final_eval(self) -> None:
        """Ultralytics would unpickle its checkpoint here. Ours holds the best weights already."""

    def _say(self, message: str) -> None:
        if RANK <= 0:
            say(f"{self.job.label}: {message}")
