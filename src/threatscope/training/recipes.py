"""The recipes `quick`, `paper` and `tuned`, and how one of them, the user's overrides and the data make a plan.

A recipe decides how a network is trained. It never changes the network.
"""

import math
from typing import Any

import polars as pl
import torch

from threatscope.config.networks import PAPER_OF_NETWORK, Paper
from threatscope.config.training import Kind, Train
from threatscope.core.errors import ThreatscopeError
from threatscope.core.letterbox import round_up_to_stride
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.kinds import recognise_kind
from threatscope.datasets.storage import Shards
from threatscope.models.build import traits_of
from threatscope.models.protocol import Traits
from threatscope.training.augmentation.collage import CollageSettings
from threatscope.training.augmentation.mosaic import MosaicSettings
from threatscope.training.plan import Plan

Recipe = dict[str, Any]  # Some fields of a `Plan`.

DEFAULT_BATCH = 16
# With AdamW. The less the images are like the photos that a backbone has learnt from, the more it has to change.
BACKBONE_LRS: dict[Kind, float] = {"xray": 8e-4, "body": 3e-4, "photos": 2e-4}
SGD_BACKBONE_LR_SHARE = 0.1  # Of the other layers' rate.
MIN_BATCH_PER_DEVICE = 2  # BatchNorm needs as many.

# What a paper does not give is Ultralytics' default, with SGD named.
PAPER_DEFAULTS: Recipe = {
    "epochs": 100,
    "image_size": 640,
    "accumulate_to": 64,
    "optimizer": "SGD",
    "lr": 0.01,
    "momentum": 0.937,
    "warmup_epochs": 3.0,
}
PAPERS: dict[Paper, Recipe] = {
    "gema": PAPER_DEFAULTS | {"epochs": 300, "augmentation": MosaicSettings(mixup=0.6)},
    "lim": PAPER_DEFAULTS | {"lr": 1e-4, "momentum": 0.9, "batch": 32},
    "fer": PAPER_DEFAULTS | {"optimizer": "AdamW", "momentum": 0.9},
    "eod": PAPER_DEFAULTS,
    # The paper names AdamW, colour jitter and blur. The numbers are ours, and the optimiser's are usual for Swin.
    "qaga": PAPER_DEFAULTS
    | {"optimizer": "AdamW", "lr": 1e-4, "momentum": 0.9, "weight_decay": 0.05}
    | {"augmentation": MosaicSettings(mosaic=0.0, blur=0.3)},
}
QUICK: Recipe = {
    "epochs": 10,
    "image_size": 96,
    "lr": 0.004,
    "augmentation": MosaicSettings(mosaic=0.0, scale=0.15, hsv_h=0.005, hsv_s=0.2, hsv_v=0.2),
}

# `python -m benchmarks ablation` measures what these are worth.
TUNED: Recipe = {
    "epochs": 30,
    "batch": 8,
    "optimizer": "Muon",
    "lr": 0.004,
    "momentum": 0.95,
    "weight_decay": 0.05,
    "average": 0.998,
    "class_gain": 2.0,
    "overlap_power": 2.0,
    "small_first_boxes": True,
}
# Photos get mosaics. Their objects are large, so a collage would save little and vary less.
COLLAGES: dict[Kind, CollageSettings] = {
    "xray": CollageSettings(room=0.8, background=0.0, zoom=0.2, transmission=True),
    "body": CollageSettings(room=0.9, background=0.2, zoom=0.2, brightness=0.15),
}
XRAY_CROP_MARGIN = 0  # Pixels. The crop is rounded outwards to the network's stride, which leaves a margin too.
XRAY_ENLARGEMENT = 1.3  # A pretrained backbone finds thin blades better in a scan that is enlarged.
# These three are in pixels.
MIN_IMAGE_SIZE = 64
MAX_DEFAULT_IMAGE_SIZE = 640
MIN_COLLAGE_SIZE = 384
FINEST_LEVEL_REACH = 24  # In cells: the longest threat that the head's finest level is trusted with alone.
DENSE_COLLAGE_BATCH = 3  # For collages that each hold a dozen threats, not one or two.
GPU_BATCH = 16  # A step on fewer images takes a GPU just as long.


def make_plan(settings: Train, training: Dataset, shards: Shards) -> Plan:
    """Return the plan for training on `training`. What `settings` gives overrides the recipe."""
    traits = traits_of(settings.architecture)
    if traits.fixed_image_size:
        settings = _with_fixed_image_size(settings, traits.fixed_image_size)
    values = _recipe(settings, traits, training, shards) | dict(traits.recipe_changes.get(settings.recipe, {}))
    if settings.minutes or settings.steps:
        values = values | {"epochs": None}
    values = values | settings.model_dump(include=set(Plan.model_fields) - {"augmentation"}, exclude_none=True)
    if settings.backbone:
        values.setdefault("backbone_lr", _backbone_lr(values))
    _check_stride(settings, traits, values["image_size"])
    values.setdefault("training_image_size", values["image_size"])

    epoch_images = _count_epoch_images(values, training)
    batch = max(min(values.get("batch", DEFAULT_BATCH), epoch_images), MIN_BATCH_PER_DEVICE * settings.devices)
    return Plan.model_validate(values | {"batch": batch, "epoch_steps": max(1, epoch_images // batch)})


def _backbone_lr(values: Recipe) -> float:
    """Return the rate of a pretrained backbone, which the rate for untrained layers would soon make forget."""
    if values.get("optimizer") == "SGD":
        return float(SGD_BACKBONE_LR_SHARE * values["lr"])
    return float(min(BACKBONE_LRS[values.get("kind") or "photos"], values["lr"]))


def _with_fixed_image_size(settings: Train, image_size: int) -> Train:
    if settings.image_size not in (None, image_size):
        raise ThreatscopeError(
            f"train.image_size is {settings.image_size}, but {settings.network_name} takes {image_size} px only. "
            "Remove it."
        )
    return settings.model_copy(update={"image_size": image_size})


def _check_stride(settings: Train, traits: Traits, image_size: int) -> None:
    stride = traits.interface.stride
    if image_size % stride and not traits.fixed_image_size:
        raise ThreatscopeError(
            f"{settings.network_name} takes multiples of {stride} px, but the image size is {image_size}. "
            f"Set train.image_size, such as to {round_up_to_stride(image_size, stride)}."
        )


def _recipe(settings: Train, traits: Traits, training: Dataset, shards: Shards) -> Recipe:
    if settings.recipe == "quick":
        return QUICK
    if settings.recipe == "tuned":
        values = _tuned_recipe(settings, traits, training, shards)
        # A shortcut that training has hardly taken must not be served. The Wiener filter needs the whole image.
        most_are_shrunk = _median_side(training) > values["image_size"]
        return values | {"reduced_jpeg": most_are_shrunk and not shards.wiener}
    paper = settings.paper or PAPER_OF_NETWORK.get(settings.network_name)
    return PAPERS[paper] if paper else PAPER_DEFAULTS


def _tuned_recipe(settings: Train, traits: Traits, training: Dataset, shards: Shards) -> Recipe:
    """Fit `TUNED` to the kind of image, to the size of the threats and to the machine."""
    stride = traits.interface.stride
    if traits.tuned_recipe is not None:
        return {"image_size": settings.image_size or _usual_image_size(training, stride), **traits.tuned_recipe}

    kind = settings.kind or recognise_kind(training, shards)
    enlargement = XRAY_ENLARGEMENT if settings.backbone and kind == "xray" else 1
    image_size = settings.image_size or _usual_image_size(training, stride, enlargement)
    longest_threat = _longest_threat(training, image_size)
    threats_are_small = longest_threat <= FINEST_LEVEL_REACH * traits.finest_stride
    values = TUNED | {"kind": kind, "image_size": image_size, "finest_level_only": threats_are_small}
    if settings.backbone:
        values["frozen_wide_kernels"] = True
    if kind == "xray" and not traits.interface.square_input:
        values["crop_margin"] = XRAY_CROP_MARGIN
    if kind in COLLAGES:
        needed_size = max(MIN_COLLAGE_SIZE, round_up_to_stride(COLLAGES[kind].room * longest_threat, stride))
        collage_size = image_size if traits.interface.square_input else min(image_size, needed_size)
        values |= {"training_image_size": collage_size, "augmentation": COLLAGES[kind]}
        if collage_size >= MIN_COLLAGE_SIZE and threats_are_small:
            values["batch"] = DENSE_COLLAGE_BATCH
    if torch.cuda.is_available():
        values["batch"] = GPU_BATCH * settings.devices
    return values


def _usual_image_size(training: Dataset, stride: int, enlargement: float = 1) -> int:
    """Return the median of the images' longer sides times `enlargement`, within the limits for a default."""
    side = round_up_to_stride(enlargement * _median_side(training), stride)
    return max(MIN_IMAGE_SIZE, min(MAX_DEFAULT_IMAGE_SIZE, side))


def _median_side(training: Dataset) -> float:
    """Return the median of the images' longer sides, in pixels."""
    return training.images.select(pl.max_horizontal("width", "height").median()).item()


def _longest_threat(training: Dataset, image_size: int) -> float:
    """Return the longest side of any threat's box, in pixels, once its image is resized to `image_size`."""
    boxes = training.threat_boxes.filter(crowd=False).join(training.images, left_on="image", right_on="name")
    box_side = pl.max_horizontal(pl.col("x2") - pl.col("x1"), pl.col("y2") - pl.col("y1"))
    return boxes.select((box_side * image_size / pl.max_horizontal("width", "height")).max()).item()


def _count_epoch_images(values: Recipe, training: Dataset) -> int:
    """Return the training images of an epoch. For collages, it is as many as have the pixels of the dataset."""
    if not isinstance(values.get("augmentation"), CollageSettings):
        return int(training.images["uses"].sum())
    share_of_square = pl.min_horizontal("width", "height") / pl.max_horizontal("width", "height")
    squares = training.images.select(share_of_square.sum()).item()
    return math.ceil(squares * (values["image_size"] / values["training_image_size"]) ** 2)
