"""What a model's loss takes and returns, in one form for all networks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Targets(NamedTuple):
    """The N labelled objects of a batch of B images, sorted by image. An image may have none."""

    image_indices: Tensor  # (N,) int64: the image that each object is in
    class_ids: Tensor  # (N,) int64, with no id for the background
    boxes_cxcywh: Tensor  # (N, 4) float32: centres and sizes, as shares of the image's width and height
    # (B, H/4, W/4) int32, for a model with masks: k + 1 where the image's kth object lies, and 0 elsewhere.
    masks: Tensor | None = None
    # These two come with a model's labels, and only to a network with the trait `soft_labels`.
    scores: Tensor | None = None  # (N,) float32: how sure each label is, from 0 to 1. None means 1 for all.
    known_classes: Tensor | None = None  # (B, classes) bool: False where an image may show a class without its label

    def to(self, device: torch.device) -> "Targets":
        """Return the targets on `device`, without waiting for the copy."""
        return Targets(*(None if tensor is None else tensor.to(device, non_blocking=True) for tensor in self))


class Batch(NamedTuple):
    """Training images and their labels, on the model's device."""

    images: Tensor  # (B, 3, H, W) float32, from `Model.normalise`
    targets: Targets


class Loss(NamedTuple):
    """A batch's loss."""

    total: Tensor  # The scalar to minimise. Several devices add theirs up.
    parts: dict[str, Tensor]  # Detached scalars for the run's history, with names such as "box_loss".


class LossSettings(NamedTuple):
    """What the recipe and the data ask of a loss. A model ignores whatever its loss has no place for."""

    class_gain: float = 0.5  # The weight of the class loss.
    overlap_power: float = 6.0  # The power to which the assigner raises IoU.
    context_ids: Sequence[int] = ()  # Classes that are no threats, such as a person. A threat outranks them.
