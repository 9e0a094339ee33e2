"""Turns a recipe's name, the user's overrides and the data into the settings that a run really uses."""

import math
from typing import Any, Literal

import numpy as np
import polars as pl
import torch

from threatscope.config.training import Kind, Train
from threatscope.core.preprocessing import resize_longer_side, round_up_to_stride
from threatscope.core.settings import Section
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.runtime.tiling import background
from threatscope.training.augmentation.collage import Windows
from threatscope.training.augmentation.mosaic import Mosaics

LARGEST_DEFAULT_SIZE = 640
LEAST_CANVAS = 384
FINEST_REACH = 192  # The longest threat, in pixels, that the head's finest level is trusted with alone.
GPU_BATCH = 16  # A step on fewer canvases takes a GPU just as long.
KIND_SAMPLE = 16
WHITE = 240


class Plan(Section):
    """Training ends at whichever of `epochs`, `steps` and `minutes` comes first."""

    epochs: int | None = None
    steps: int | None = None
    minutes: float | None = None
    kind: Kind | None = None
    image_size: int
    canvas: int  # The side of a training picture.
    batch: int
    epoch_steps: int
    augmentation: Mosaics | Windows = Mosaics()
    finest_level_only: bool = False
    small_first_boxes: bool = False

    optimizer: Literal["SGD", "AdamW", "Muon"] = "AdamW"
    lr: float
    final_lr_share: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 5e-4
    accumulate_to: int | None = None  # Gradients add up over this many pictures.
    warmup_epochs: float = 0.0  # Without any, a short warm-up counted in steps.
    average: float = 0.9999  # The share of the weights' moving average that a step keeps.
    class_gain: float = 0.5
    overlap_power: float = 6.0  # How strongly the assigner prefers the cells whose boxes fit already.

    @property
    def most_steps(self) -> float:
        return min(self.steps or math.inf, (self.epochs or math.inf) * self.epoch_steps)


_ULTRALYTICS = {
    "epochs": 100,
    "image_size": 640,
    "accumulate_to": 64,
    "optimizer": "SGD",
    "lr": 0.01,
    "momentum": 0.937,
    "warmup_epochs": 3.0,
}
PAPERS: dict[str, dict[str, Any]] = {
    "gema": _ULTRALYTICS | {"epochs": 300, "augmentation": Mosaics(mixup=0.6)},
    "lim": _ULTRALYTICS | {"lr": 1e-4, "momentum": 0.9, "batch": 32},
    "fer": _ULTRALYTICS | {"optimizer": "AdamW", "momentum": 0.9},
    "eod": _ULTRALYTICS,
}
QUICK = {
    "epochs": 10,
    "image_size": 96,
    "lr": 0.004,
    "augmentation": Mosaics(mosaic=0.0, scale=0.15, hsv_h=0.005, hsv_s=0.2, hsv_v=0.2),
}

# `python -m benchmarks ablation` measures what these are worth.
TUNED = {
    "epochs": 30,
    "optimizer": "Muon",
    "lr": 0.004,
    "momentum": 0.95,
    "weight_decay": 0.05,
    "average": 0.998,
    "class_gain": 2.0,
    "overlap_power": 2.0,
    "small_first_boxes": True,
}
# Photos get mosaics. Their objects are large, so windows save little and vary less.
WINDOWS: dict[Kind, Windows] = {
    "xray": Windows(room=0.8, background=0.0, mined=0.5, zoom=0.2, transmission=True, tilted=0.7, overlaid=0.3),
    "body": Windows(room=0.9, background=0.2, mined=0.5, zoom=0.2, brightness=0.15),
}


def make_plan(settings: Train, training: Dataset, shards: Shards) -> Plan:
    if settings.recipe == "paper":
        values = PAPERS.get(settings.paper or settings.network.removesuffix("-seg"), _ULTRALYTICS)
    else:
        values = QUICK if settings.recipe == "quick" else _tuned(settings, training, shards)
    if settings.minutes or settings.steps:
        values = values | {"epochs": None}
    values = values | settings.model_dump(include=set(Plan.model_fields), exclude_none=True)

    size, pictures = values["image_size"], int(training.images["uses"].sum())
    if isinstance(values.get("augmentation"), Windows):  # As many pixels as the images, whatever their weights.
        area = pl.min_horizontal("width", "height") / pl.max_horizontal("width", "height")
        pictures = math.ceil(training.images.select(area.sum()).item() * (size / values["canvas"]) ** 2)
    batch = max(min(values.get("batch", 16), pictures), 2 * settings.devices)
    return Plan.model_validate({"canvas": size} | values | {"batch": batch, "epoch_steps": max(1, pictures // batch)})


def kind_of(training: Dataset, shards: Shards) -> Kind:
    """Baggage lies on white, and body scans are grey."""
    hashes = training.images["sha256"].unique().sort().head(KIND_SAMPLE)
    small = [resize_longer_side(shards.pixels(sha256), 64) for sha256 in hashes]
    if np.median([background(rgb) for rgb in small]) >= WHITE:
        return "xray"
    return "body" if np.median([np.ptp(rgb, axis=2).mean() for rgb in small]) < 2 else "photos"


def _tuned(settings: Train, training: Dataset, shards: Shards) -> dict[str, Any]:
    longer = pl.max_horizontal("width", "height")
    usual = round_up_to_stride(training.images.select(longer.median()).item(), 32)
    size = settings.image_size or max(64, min(LARGEST_DEFAULT_SIZE, usual))
    if settings.architecture.interface.square_input:
        return {"epochs": 100, "image_size": size, "lr": 2e-4}

    boxes = training.threat_boxes.filter(crowd=False).join(training.images, left_on="image", right_on="name")
    lengths = pl.max_horizontal(pl.col("x2") - pl.col("x1"), pl.col("y2") - pl.col("y1")) * size / longer
    longest, kind = boxes.select(lengths.max()).item(), settings.kind or kind_of(training, shards)
    values = TUNED | {"kind": kind, "image_size": size, "finest_level_only": longest <= FINEST_REACH, "batch": 8}
    if kind in WINDOWS:
        canvas = min(size, max(LEAST_CANVAS, round_up_to_stride(WINDOWS[kind].room * longest, 32)))
        values |= {"canvas": canvas, "augmentation": WINDOWS[kind]}
        if canvas >= LEAST_CANVAS and longest <= FINEST_REACH:  # It holds a dozen threats, not one or two.
            values["batch"] = 3
    return values | ({"batch": GPU_BATCH * settings.devices} if torch.cuda.is_available() else {})
