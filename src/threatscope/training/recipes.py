"""Turns a recipe's name, the user's overrides and the data into the settings that a run really uses."""

from typing import Any

import polars as pl

from threatscope.config.section import Section
from threatscope.config.training import Train
from threatscope.data.dataset import Dataset
from threatscope.inference.preprocess import to_stride

LARGEST_DEFAULT_SIZE = 640
LARGEST_CROP = 256


class Plan(Section):
    """Training ends at whichever of `epochs`, `steps` and `minutes` comes first."""

    epochs: int | None = None
    steps: int | None = None
    minutes: float | None = None
    image_size: int
    crop: int | None = None  # The side of the windows that stand in for whole images.
    batch: int = 16
    accumulate_to: int | None = None  # Gradients add up over this many images.
    optimizer: str = "AdamW"
    lr: float
    final_lr_share: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 5e-4
    warmup_epochs: float | None = None  # Without it, a short warm-up counted in steps.
    augmentation: dict[str, float] = {}  # Changes to Ultralytics' defaults, by its names.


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
    "gema": _ULTRALYTICS | {"epochs": 300, "augmentation": {"mosaic": 1.0, "mixup": 0.6, "fliplr": 0.5, "scale": 0.5}},
    "lim": _ULTRALYTICS | {"lr": 1e-4, "momentum": 0.9, "batch": 32},
    "fer": _ULTRALYTICS | {"optimizer": "AdamW", "momentum": 0.9},
    "eod": _ULTRALYTICS,
}

_MILD = {"mosaic": 0.0, "hsv_h": 0.005, "hsv_s": 0.2, "hsv_v": 0.2}
QUICK = {"epochs": 10, "image_size": 96, "lr": 0.004, "augmentation": _MILD | {"scale": 0.15}}


def plan(settings: Train, training: Dataset) -> Plan:
    if settings.recipe == "paper":
        values = PAPERS.get(settings.paper or settings.network.removesuffix("-seg"), _ULTRALYTICS)
    else:
        values = QUICK if settings.recipe == "quick" else _tuned(settings, training)
    overrides = settings.model_dump(include=set(Plan.model_fields), exclude_none=True)
    if settings.minutes or settings.steps:
        values = values | {"epochs": None}
    return Plan(**values | overrides)


def _tuned(settings: Train, training: Dataset) -> dict[str, Any]:
    """Small objects are learnt from windows around them, at the scale at which they will be served."""
    longer = pl.max_horizontal("width", "height")
    size = settings.image_size or max(
        64, min(LARGEST_DEFAULT_SIZE, to_stride(training.images.select(longer.median()).item()))
    )
    boxes = training.threat_boxes.join(training.images, left_on="image", right_on="name")
    side = pl.max_horizontal(pl.col("x2") - pl.col("x1"), pl.col("y2") - pl.col("y1")) * size / longer
    crop = max(128, to_stride(2 * boxes.select(side.quantile(0.9)).item()))
    values = {"epochs": 100, "image_size": size, "lr": 0.002}
    if crop > min(LARGEST_CROP, 0.7 * size) or settings.architecture.needs_squares:
        return values
    return values | {"crop": crop, "augmentation": _MILD | {"scale": 0.2, "translate": 0.3, "flipud": 0.5}}
