"""The settings that a training run really uses, once its recipe, its overrides and its data have had their say."""

import math
from typing import Literal

from pydantic import ConfigDict, Field

from threatscope.config.training import Kind
from threatscope.core.settings import Section
from threatscope.training.augmentation.collage import CollageSettings
from threatscope.training.augmentation.mosaic import MosaicSettings


class Plan(Section):
    """A run's hyperparameters. They are logged with the run, under these names."""

    model_config = ConfigDict(serialize_by_alias=True)

    # Training ends at whichever of these three comes first.
    epochs: int | None = None
    steps: int | None = None
    minutes: float | None = None

    kind: Kind | None = None
    image_size: int  # Each image's longer side is resized to this many pixels, in training and in service.
    # The side of the squares that augmentation makes. A collage may be smaller than `image_size`.
    training_image_size: int = Field(serialization_alias="canvas")
    batch: int  # Training images in a step, on all devices together.
    epoch_steps: int
    # The shortcuts that the network is trained with, and then served with. `Variant` explains them.
    reduced_jpeg: bool = False
    crop_margin: int | None = None
    augmentation: MosaicSettings | CollageSettings = MosaicSettings()
    finest_level_only: bool = False  # See `Model.keep_finest_level`.
    small_first_boxes: bool = False  # See `Model.start_boxes_small`.

    optimizer: Literal["SGD", "AdamW", "Muon"] = "AdamW"
    lr: float
    backbone_lr: float | None = None  # For the parameters of `train.backbone`.
    frozen_wide_kernels: bool = False  # That backbone's depthwise kernels of over 3x3 keep their pretrained values.
    final_lr_share: float = 0.01  # The rate decays linearly to this share of `lr`.
    momentum: float = 0.9
    weight_decay: float = 5e-4
    accumulate_to: int | None = None  # Gradients add up over this many training images.
    warmup_epochs: float = 0.0  # Without any, there is a short warm-up that is counted in steps.
    # With SGD, the biases' rate falls from this during the warm-up, while the other rates rise from 0.
    first_bias_lr: float = 0.1
    average: float = 0.9999  # The decay of the weights' moving average.
    class_gain: float = 0.5  # The weight of the class loss.
    overlap_power: float = 6.0  # The power to which the assigner raises IoU.

    @property
    def max_steps(self) -> float:
        """The step at which training ends. It is infinite if the budget is in minutes alone."""
        return min(self.steps or math.inf, (self.epochs or math.inf) * self.epoch_steps)
