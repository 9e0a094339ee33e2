"""Lets a result find its image again, to draw itself, and never shows it another picture than the one it is about."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ImageError, UsageError
from threatscope.core.preprocessing import Preprocessing
from threatscope.core.results import Result
from threatscope.io.annotation import annotate_image, annotate_resized
from threatscope.io.drawing import data_uri
from threatscope.runtime.inputs import ChannelOrder, Image, decode_image

NOTEBOOK_SIDE = 640  # The longer side of a result's picture in a notebook, in pixels.
_REMEDY = "Give the image that was scanned: result.plot(image)."


class FileState(NamedTuple):
    """A file, and the facts that change when it is written or replaced."""

    path: Path
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self | None:
        """Return the file's present state, or None if it has none that can be read."""
        try:
            absolute = Path(path).absolute()
            status = absolute.stat()
        except (OSError, ValueError):
            return None
        return cls(absolute, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class ResultPlotter:
    """Draws a result. It knows how the detector reads and annotates images, and where the result's image is."""

    preprocessing: Preprocessing
    channel_order: ChannelOrder
    alarm_thresholds: Mapping[str, float]
    file: FileState | None = None  # As it was just before the scan read it.
    content: bytes | Pixels | None = None  # A file's bytes, or decoded pixels that nobody else can change.

    def __getstate__(self) -> dict[str, Any]:
        """Leave the pixels out of a pickle, which may be stored or sent where the image should not go."""
        # Not `vars`, which would make every attribute's name count in the stages' fingerprints.
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"content": None}

    def with_image(self, image: Image, keep_pixels: bool) -> Self:
        """Return a plotter for an image that is about to be scanned: a path, a file's bytes, or decoded pixels.

        A path is always remembered. An image in memory is kept only with `keep_pixels`.
        """
        if isinstance(image, str | os.PathLike):
            return replace(self, file=FileState.read(image))
        if keep_pixels and isinstance(image, np.ndarray):
            return replace(self, content=image.copy())  # The caller may write its next frame into the array.
        if keep_pixels and isinstance(image, bytes | bytearray | memoryview):
            return replace(self, content=bytes(image))
        return self

    def plot(self, result: Result, image: Image | None = None) -> Pixels:
        """Return the annotated image as RGB, at its own size. `image` stands in for one that was not kept."""
        pixels = self._scanned_pixels() if image is None else self._decode(image)
        height, width = pixels.shape[:2]
        if (width, height) != result.size_wh:
            scanned_width, scanned_height = result.size_wh
            raise UsageError(
                f"{result.source} was {scanned_width}x{scanned_height}, but this image is {width}x{height}. {_REMEDY}"
            )
        return annotate_image(
            self.alarm_thresholds, pixels, result.detections, result.reasons, result.opaque_boxes_xyxy
        )

    def picture_uri(self, result: Result) -> str:
        """Return a small annotated picture as a `data:` address."""
        return data_uri(annotate_resized(self.alarm_thresholds, self._scanned_pixels(), result, NOTEBOOK_SIDE))

    def _decode(self, image: Image) -> Pixels:
        return decode_image(image, self.preprocessing, channel_order=self.channel_order)

    def _scanned_pixels(self) -> Pixels:
        """Return the image that was scanned, from memory or its file. Raises UsageError if it is gone or changed."""
        if isinstance(self.content, bytes):
            return self._decode(self.content)
        if self.content is not None:
            return self.content
        if self.file is None:
            raise UsageError(f"This result holds no pixels, as after a stream, a large batch or a pickle. {_REMEDY}")
        try:
            pixels = self._decode(self.file.path)
        except ImageError as error:
            raise UsageError(f"{self.file.path} cannot be read again: {error}. {_REMEDY}") from None
        # The check comes after the reading, so that it also sees a change during the reading.
        if FileState.read(self.file.path) != self.file:
            raise UsageError(f"{self.file.path} has changed since it was scanned. {_REMEDY}")
        return pixels
