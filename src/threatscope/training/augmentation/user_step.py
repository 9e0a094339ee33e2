"""Applies the user's own augmentation to a training image, repeatably, and checks what it gives back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from threatscope.config.parts import Part
from threatscope.core.arrays import Floats, Pixels
from threatscope.core.errors import format_list
from threatscope.core.letterbox import PADDING, resize_longer_side
from threatscope.training.augmentation.training_image import MIN_BOX_SIDE, TrainingImage
from threatscope.user_code.augmentations import (
    AlbumentationsAugmentation,
    Augmented,
    PlainAugmentation,
    load_augmentation,
)
from threatscope.user_code.loading import definition_error, explain_errors


class UserStep:
    """The step that `train.augmentation` adds after the recipe's own augmentation."""

    def __init__(self, part: Part, classes: list[str], with_masks: bool) -> None:
        self.part = part
        self.classes = classes
        self.with_masks = with_masks
        self._augmentation: PlainAugmentation | AlbumentationsAugmentation | None = load_augmentation(part)
        if with_masks and isinstance(self._augmentation, PlainAugmentation):
            raise definition_error(
                part, "the network learns masks, which a plain function cannot move. Use an Albumentations pipeline."
            )

    def __getstate__(self) -> dict[str, Any]:
        # A user's object may not bear pickling, so a loader's process imports it for itself.
        return {"part": self.part, "classes": self.classes, "with_masks": self.with_masks, "_augmentation": None}

    def apply(self, image: TrainingImage, rng: np.random.Generator) -> None:
        """Change the image and its labels in place. A result of another size is resized and padded to fit."""
        result = self._run(image, rng)
        rgb = self._checked_pixels(result.image)
        boxes_xyxy, class_ids = self._checked_labels(result)

        side = len(image.rgb)
        fitted = rgb if rgb.shape == image.rgb.shape else resize_longer_side(rgb, side)
        height, width = fitted.shape[:2]
        scale_xy = np.divide((width, height), rgb.shape[1::-1])
        boxes_xyxy = (boxes_xyxy * np.tile(scale_xy, 2)).clip(0, (width, height, width, height))
        is_kept = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).min(1) > MIN_BOX_SIDE

        image.rgb[:] = PADDING
        image.rgb[:height, :width] = fitted
        image.boxes_xyxy = boxes_xyxy[is_kept]
        image.classes = class_ids[is_kept]
        image.scores = np.ones(len(image.classes))
        if result.instances is not None:
            new_numbers = np.concatenate([[0], np.cumsum(is_kept) * is_kept])
            resized = cv2.resize(result.instances, (width, height), interpolation=cv2.INTER_NEAREST)
            image.moved_instances = np.zeros((side, side), np.int32)
            image.moved_instances[:height, :width] = new_numbers[resized]

    def _run(self, image: TrainingImage, rng: np.random.Generator) -> Augmented:
        augmentation = self._augmentation = self._augmentation or load_augmentation(self.part)
        inputs = (image.rgb.copy(), image.boxes_xyxy.copy(), np.array(self.classes)[image.classes], rng)
        with explain_errors(self.part), _seeded_global_generators(int(rng.integers(2**32))):
            if self.with_masks and isinstance(augmentation, AlbumentationsAugmentation):
                return augmentation(*inputs, image.instances())
            return augmentation(*inputs)

    def _checked_pixels(self, pixels: Any) -> Pixels:
        if isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8 and pixels.size:
            if pixels.ndim == 3 and pixels.shape[2] == 3:
                return np.ascontiguousarray(pixels)
            if pixels.ndim == 2 or pixels.shape[2:] == (1,):
                return np.dstack([pixels] * 3)
        description = type(pixels).__name__
        if hasattr(pixels, "dtype"):
            description += f" of {pixels.dtype} with the shape {tuple(pixels.shape)}"
        raise definition_error(
            self.part,
            f"its image is a {description}, but must be a (height, width, 3) array of uint8. "
            "Leave out Normalize, ToFloat and ToTensorV2: the network normalises its own input.",
        )

    def _checked_labels(self, result: Augmented) -> tuple[Floats, NDArray[np.int64]]:
        """Return the result's (N, 4) boxes and (N,) class ids."""
        with explain_errors(self.part):
            boxes_xyxy = np.asarray(result.boxes_xyxy, float)
            names = [str(name) for name in result.classes]
        if not boxes_xyxy.size:
            boxes_xyxy = boxes_xyxy.reshape(0, 4)
        if boxes_xyxy.shape != (len(names), 4):
            problem = (
                f"it returned {len(names)} classes, so its boxes must be ({len(names)}, 4), not {boxes_xyxy.shape}."
            )
            raise definition_error(self.part, problem)
        is_valid = np.isfinite(boxes_xyxy).all(1) & (boxes_xyxy[:, :2] <= boxes_xyxy[:, 2:]).all(1)
        if not is_valid.all():
            box = boxes_xyxy[~is_valid][0].round(1).tolist()
            raise definition_error(self.part, f"it returned the box {box}, which is not left, top, right and bottom.")
        if unknown := sorted(set(names) - set(self.classes)):
            problem = f"it returned the class {format_list(unknown)}, but the classes are {format_list(self.classes)}."
            raise definition_error(self.part, problem)
        return boxes_xyxy, np.array([self.classes.index(name) for name in names], np.int64)


@contextmanager
def _seeded_global_generators(seed: int) -> Iterator[None]:
    """Seed `random`, `np.random` and torch for the block, in case the user's code draws from them, and restore them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
