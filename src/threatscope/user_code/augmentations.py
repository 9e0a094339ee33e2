"""Gives a user's augmentation one form, whether it is a plain callable or an Albumentations pipeline."""

import copy
import inspect
import random
import sys
import warnings
from collections.abc import Callable
from functools import partial
from inspect import getmembers_static
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from threatscope.config.parts import Part
from threatscope.core.arrays import Floats, Pixels
from threatscope.user_code.loading import call_problem, check_call, definition_error, explain_errors, load_part

INPUTS = ("image", "boxes", "classes", "rng")
NEAREST_NEIGHBOUR = 0  # OpenCV's code. A mask holds objects' numbers, and a blend of two would be a third object's.


class Augmented(NamedTuple):
    """What an augmentation gave, before any check."""

    image: Any
    boxes_xyxy: Any
    classes: Any  # The name of each box's class.
    instances: Any = None  # (H, W): k + 1 where the kth box's object lies, if masks were followed.


class PlainAugmentation:
    """A callable that takes an image, its boxes, their classes and a generator, and returns the first three."""

    def __init__(self, part: Part, function: Callable[..., Any]) -> None:
        self.part = part
        self.function = function

    def __call__(
        self, rgb: Pixels, boxes_xyxy: Floats, classes: NDArray[np.str_], rng: np.random.Generator
    ) -> Augmented:
        result = self.function(rgb, boxes_xyxy, classes, rng)
        if not isinstance(result, tuple | list) or len(result) != 3:
            found = type(result).__name__
            raise definition_error(self.part, f"it returned a {found}, but must return (image, boxes, classes).")
        return Augmented(*result)


class AlbumentationsAugmentation:
    """An Albumentations pipeline or transform, given boxes in whichever format it asks for."""

    def __init__(self, transform: Any) -> None:
        library = sys.modules["albumentations"]
        self.box_settings = _box_settings(transform) or library.BboxParams("pascal_voc")
        # The user's object runs whole, with its own options, inside a Compose that sees to the boxes. It is copied,
        # because a Compose alters what it holds.
        with warnings.catch_warnings(action="ignore"):  # It warns if no step moves a box.
            self.compose = library.Compose(
                [copy.deepcopy(transform)], self.box_settings, mask_interpolation=NEAREST_NEIGHBOUR
            )

    def __call__(
        self,
        rgb: Pixels,
        boxes_xyxy: Floats,
        classes: NDArray[np.str_],
        rng: np.random.Generator,
        instances: NDArray[np.int32] | None = None,
    ) -> Augmented:
        self.compose.set_random_state(rng, random.Random(int(rng.integers(2**63))))
        # Each box carries its number in a fifth column, by which it is known after others have been dropped.
        boxes = _from_xyxy(boxes_xyxy, self.box_settings.format, rgb.shape)
        inputs: dict[str, Any] = {"image": rgb, "bboxes": np.column_stack([boxes, np.arange(len(boxes))])}
        inputs |= {field: classes.tolist() for field in self.box_settings.label_fields or []}
        if instances is not None:
            inputs["mask"] = instances.astype(np.float32)
        outputs = self.compose(**inputs)

        rows = np.asarray(outputs["bboxes"], float).reshape(-1, 5)
        kept = np.rint(rows[:, 4]).astype(int)
        moved_xyxy = _to_xyxy(rows[:, :4], self.box_settings.format, outputs["image"].shape)
        if instances is None:
            return Augmented(outputs["image"], moved_xyxy, classes[kept])
        new_numbers = np.zeros(len(classes) + 1, np.int32)
        new_numbers[kept + 1] = np.arange(1, len(kept) + 1)
        old_numbers = np.rint(np.asarray(outputs["mask"])).astype(int)
        old_numbers[(old_numbers < 0) | (old_numbers > len(classes))] = 0  # A transform's own fill.
        return Augmented(outputs["image"], moved_xyxy, classes[kept], new_numbers[old_numbers])


def load_augmentation(part: Part) -> PlainAugmentation | AlbumentationsAugmentation:
    """Load an augmentation. A class, or a function that takes the part's arguments alone, is called to make it."""
    loaded = load_part(part)
    is_factory = inspect.isclass(loaded) or (inspect.isfunction(loaded) and not call_problem(part, loaded, ()))
    if is_factory:
        check_call(part, loaded, ())
        with explain_errors(part):
            loaded = loaded(**part.arguments)
    if _is_albumentations(loaded):
        if part.arguments and not is_factory:
            raise definition_error(part, "a finished pipeline takes no arguments. Name a function that makes one.")
        with explain_errors(part):
            return AlbumentationsAugmentation(loaded)
    if not callable(loaded):
        raise definition_error(
            part,
            f"this gives a {type(loaded).__name__}, but an augmentation is a function or an Albumentations Compose.",
        )
    if is_factory:
        check_call(part.model_copy(update={"arguments": {}}), loaded, INPUTS)
        return PlainAugmentation(part, loaded)
    check_call(part, loaded, INPUTS)
    return PlainAugmentation(part, partial(loaded, **part.arguments))


def _is_albumentations(value: Any) -> bool:
    library = sys.modules.get("albumentations")  # It is no dependency of ours. A user's part has imported it, or not.
    return library is not None and isinstance(value, library.BaseCompose | library.BasicTransform)


def _box_settings(transform: Any) -> Any:
    """Return a pipeline's `bbox_params`, or those of the pipelines in a container such as OneOf, or else None."""
    if processor := getattr(transform, "processors", {}).get("bboxes"):
        return processor.params
    inner_settings = [settings for step in getattr(transform, "transforms", []) if (settings := _box_settings(step))]
    if any(getmembers_static(settings) != getmembers_static(inner_settings[0]) for settings in inner_settings):
        raise ValueError(
            "its pipelines differ in their bbox_params. Put them in one Compose, and give it the ones to use."
        )
    return inner_settings[0] if inner_settings else None


def _from_xyxy(boxes_xyxy: Floats, box_format: str, image_shape: tuple[int, ...]) -> Floats:
    """Convert (N, 4) corners in pixels to one of Albumentations' four formats."""
    size_wh = np.array(image_shape[1::-1])
    # A hair inside the image, because Albumentations refuses a box that its own rounding puts over the edge.
    corners = boxes_xyxy.clip(1e-3, np.tile(size_wh, 2) - 1e-3)
    top_left, bottom_right = np.hsplit(corners, 2)
    if box_format == "coco":
        return np.hstack([top_left, bottom_right - top_left])
    if box_format == "yolo":
        return np.hstack([(top_left + bottom_right) / 2 / size_wh, (bottom_right - top_left) / size_wh])
    return corners / np.tile(size_wh, 2) if box_format == "albumentations" else corners


def _to_xyxy(boxes: Floats, box_format: str, image_shape: tuple[int, ...]) -> Floats:
    """Undo `_from_xyxy`, for an image that may have another size."""
    size_wh = np.array(image_shape[1::-1])
    first, second = np.hsplit(boxes, 2)
    if box_format == "coco":
        return np.hstack([first, first + second])
    if box_format == "yolo":
        return np.hstack([(first - second / 2) * size_wh, (first + second / 2) * size_wh])
    return boxes * np.tile(size_wh, 2) if box_format == "albumentations" else boxes
