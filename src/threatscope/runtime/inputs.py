"""Input handling: the forms in which a detector takes images, and the decoding and preprocessing of each."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple, cast

import cv2
import numpy as np
from PIL import Image as Pillow

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.errors import ImageError
from threatscope.core.letterbox import resize_longer_side
from threatscope.core.preprocessing import Preprocessing
from threatscope.core.wiener import wiener
from threatscope.io.images import decode, decode_reduced, from_array, from_pillow, read_image_file
from threatscope.runtime.image_checks import CheckResult
from threatscope.runtime.tensors import CHANNEL_COUNTS, Tensor, from_tensor, is_tensor

# A path, a file's bytes, an (H, W) or (H, W, C) array, a (C, H, W) torch tensor, or a Pillow image.
Image = str | os.PathLike[str] | bytes | np.ndarray | Tensor | Pillow.Image
ChannelOrder = Literal["rgb", "bgr"]  # Of arrays and tensors. Files and Pillow images know their own.

PILLOW_BYTES_PER_PIXEL = 4


class ScaledImage(NamedTuple):
    """An image that is decoded and scaled, but not checked yet."""

    rgb: Pixels  # (H, W, 3), at the network's scale.
    original_wh: tuple[int, int]


class PreparedImage(NamedTuple):
    """An image that is decoded, scaled and checked, and ready to be cut into the network's inputs."""

    rgb: Pixels  # (H, W, 3), at the network's scale.
    original_wh: tuple[int, int]
    check_result: CheckResult

    @property
    def scale_xy(self) -> Floats:
        """The factors (2,) that take x and y in `rgb` to the upright original image."""
        height, width = self.rgb.shape[:2]
        return np.divide(self.original_wh, (width, height))


def decode_image(
    image: Image, preprocessing: Preprocessing, strict: bool = True, channel_order: ChannelOrder = "rgb"
) -> Pixels:
    """Return an image in any form as upright 8-bit pixels, at its own size. Raises `ImageError` if it cannot be read.

    Unless `strict`, a file is read even if the window clips or flattens it. The result is grey or RGB, whatever
    `channel_order` an array or a tensor has.
    """
    if isinstance(image, np.ndarray):
        _refuse_channels_first(image)
        return _to_rgb(from_array(image, preprocessing.window), channel_order)
    if is_tensor(image):
        return _to_rgb(from_tensor(image, preprocessing.window), channel_order)
    if isinstance(image, Pillow.Image):
        return from_pillow(image, preprocessing.window)
    return decode(file_content(image), preprocessing.window, strict)


def preprocess(
    image: Image, preprocessing: Preprocessing, reduced_jpeg: bool = False, strict: bool = True
) -> ScaledImage:
    """Decode, filter and scale an image.

    With `reduced_jpeg`, a large JPEG is decoded at a fraction of its size, and the rest of the way is interpolated.
    """
    if reduced_jpeg and not is_decoded(image):
        content = file_content(image)
        pixels, original_wh = decode_reduced(content, preprocessing.window, preprocessing.longer_side, strict)
    else:
        pixels = decode_image(image, preprocessing, strict)
        original_wh = pixels.shape[1], pixels.shape[0]
    if preprocessing.wiener:
        pixels = wiener(pixels, preprocessing.wiener)
    averaged_below = 0.5 if reduced_jpeg else 1
    return ScaledImage(resize_longer_side(pixels, preprocessing.longer_side(*original_wh), averaged_below), original_wh)


def is_decoded(image: object) -> bool:
    """Return whether an image is an array, a tensor or a Pillow image, as opposed to a file or its bytes."""
    return isinstance(image, np.ndarray | Pillow.Image) or is_tensor(image)


def is_single_image(images: object) -> bool:
    """Return whether `images` is one image, and not a collection of them, although it can be iterated."""
    if isinstance(images, np.ndarray) or is_tensor(images):
        return images.ndim < 4
    return isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | io.IOBase | Pillow.Image)


def as_stream(images: Image | Iterable[Image]) -> Iterable[Image]:
    """Return the images that `Detector.stream` goes through, so that one image is never taken row by row."""
    is_grey_stack = isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[2] not in CHANNEL_COUNTS
    return cast(Iterable[Image], [images] if is_single_image(images) and not is_grey_stack else images)


def source_name(image: Image, index: int) -> str:
    """Return what a result calls an image: its path, or else its index among the images of the call."""
    return os.fspath(image) if isinstance(image, str | os.PathLike) else f"image {index}"


def copy_if_mutable(image: Image) -> Image:
    """Return an image that nobody else can change. A camera may write its next frame into the buffer of its last."""
    if isinstance(image, np.ndarray):
        return image.copy()
    if is_tensor(image):
        return image.detach().clone()
    if isinstance(image, Pillow.Image) and image.format is None:  # One that has a format was opened from a file.
        return image.copy()
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    return image


def bytes_in_memory(image: Image) -> int:
    """Return about how much memory an image holds before it is decoded. A path holds none."""
    if isinstance(image, Pillow.Image):
        return PILLOW_BYTES_PER_PIXEL * image.width * image.height
    if isinstance(image, np.ndarray):
        return image.nbytes
    if is_tensor(image):
        return image.numel() * image.element_size()
    if isinstance(image, bytes):
        return len(image)
    return 0


def _refuse_channels_first(values: np.ndarray) -> None:
    if values.ndim == 3 and len(values) in CHANNEL_COUNTS and values.shape[2] not in CHANNEL_COUNTS:
        raise ImageError(
            f"an array of {values.dtype} with shape {values.shape} is not a grey, RGB or RGBA image; "
            "if its channels come first, move them last, as in (H, W, C)"
        )


def _to_rgb(pixels: Pixels, channel_order: ChannelOrder) -> Pixels:
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if channel_order == "bgr" and pixels.ndim == 3 else pixels


def file_content(image: object) -> bytes:
    """Return the bytes of an image that is a file, or is given as a file's bytes. Raises `ImageError` otherwise."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        return read_image_file(Path(image))
    raise ImageError(f"a {type(image).__name__} is not an image")
