"""Reads torch tensors as images, by torch's conventions. It never imports torch: whoever has a tensor has done that.

A tensor does not say how its axes and values are meant. Whatever could be meant in two ways is refused, because a
wrong guess shows the network a picture in which it finds nothing.
"""

import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.errors import ImageError
from threatscope.io.bit_depth import DARKEST_PEAK, scale_to_uint8
from threatscope.io.images import from_array
from threatscope.io.limits import check_size

CHANNEL_COUNTS = (1, 3, 4)  # Grey, RGB and RGBA.
RANGE_TOLERANCE = 0.01  # Rounding may take a float this far outside 0 to 1.
LEVEL_TOLERANCE = 0.1  # A float that was made from 8 bits lies this near to a whole level, of 255.
HIGHEST_FLOAT_WHITE = 2  # A window that ends at or below this was made for floats.


class Tensor(Protocol):
    """The part of `torch.Tensor` that a scan uses."""

    @property
    def ndim(self) -> int: ...
    def numel(self) -> int: ...
    def element_size(self) -> int: ...
    def detach(self) -> Any: ...


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Return whether `value` is a torch tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_tensor(tensor: Tensor, window: Sequence[float] | None = None) -> Pixels:
    """Convert a (C, H, W), (1, C, H, W) or (H, W) tensor on any device to uint8, grey (H, W) or colour (H, W, 3).

    It holds uint8, floats from 0 to 1, or uint16, which goes through `window` as a 16-bit file does. Anything else
    raises `ImageError`.
    """
    values = _channels_first(_to_numpy(tensor))
    check_size(values.shape[2], values.shape[1])
    if len(values) == 4:
        values = _without_opaque_alpha(values)
    if values.dtype.kind == "f":
        _check_unit_range(values)
        if not window or window[1] > HIGHEST_FLOAT_WHITE:
            values = _floats_to_uint8(values, window)
    elif values.dtype not in (np.uint8, np.uint16):
        raise ImageError(f"a tensor of {values.dtype} has no known range; give uint8, or floats from 0 to 1")
    elif values.max() == 1:
        raise ImageError(
            f"the {values.dtype} tensor holds only 0 and 1, as if floats were cast without scaling; give the floats"
        )
    return from_array(np.stack(list(values), axis=-1), window)


def _to_numpy(tensor: Tensor) -> NDArray[Any]:
    try:
        on_cpu = tensor.detach().cpu()
        return (on_cpu.float() if on_cpu.is_floating_point() else on_cpu).numpy(force=True)
    except (RuntimeError, TypeError) as error:  # Such as a sparse, quantised or meta tensor.
        raise ImageError(f"the tensor's values cannot be read: {error}") from None


def _channels_first(values: NDArray[Any]) -> NDArray[Any]:
    """Return one image's values as (C, H, W). Raises `ImageError` if they may have another layout."""
    subject = f"a tensor of shape {values.shape}"
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    elif values.ndim == 2:
        values = values[None]
    if values.ndim == 4:
        raise ImageError(f"{subject} is a batch; give it by itself, and not among other images")
    if values.ndim == 3 and values.shape[2] in CHANNEL_COUNTS:
        raise ImageError(f"{subject} seems to have its channels last; move them first, as in (C, H, W)")
    if values.ndim != 3 or len(values) not in CHANNEL_COUNTS or not values.size:
        raise ImageError(f"{subject} is not an image; give (C, H, W) or (N, C, H, W), with 1 or 3 channels")
    return values


def _without_opaque_alpha(values: NDArray[Any]) -> NDArray[Any]:
    opaque = np.iinfo(values.dtype).max if values.dtype.kind in "ui" else 1
    if (values[3] != opaque).any():
        raise ImageError(
            "a tensor with 4 channels may be an image with transparency, or four grey images; "
            "give the image's file, or a batch of shape (4, 1, H, W)"
        )
    return values[:3]


def _check_unit_range(values: Floats) -> None:
    lowest = float(values.min())
    highest = float(values.max())
    if not np.isfinite([lowest, highest]).all():
        raise ImageError("the tensor has values that are not numbers")
    subject = f"the tensor's floats run from {lowest:.3g} to {highest:.3g}, and not from 0 to 1"
    if lowest < -RANGE_TOLERANCE:
        raise ImageError(f"{subject}; if they are standardised, give the image from before that step")
    if highest > 1 + RANGE_TOLERANCE:
        raise ImageError(f"{subject}; if they are standardised, undo that, and if they end at 255, divide by 255")


def _floats_to_uint8(values: Floats, window: Sequence[float] | None) -> Pixels:
    """Map 0..1 to 0..255. Raises `ImageError` for floats that may stand for an image of more than 8 bits."""
    pixels = scale_to_uint8(values, 0, 1)
    is_dark = values.max() <= DARKEST_PEAK
    if not (window or is_dark) or np.abs(255 * values - pixels).max() <= LEVEL_TOLERANCE:
        return pixels
    if window:
        raise ImageError(
            f"the model reads deep images from {window[0]:g} to {window[1]:g}, and floats do not say which value "
            "their 1 stands for; give a uint16 tensor, or the file"
        )
    raise ImageError(
        f"the tensor's floats reach only {values.max():.3g}, as if divided by too much; scale white to 1, or give uint8"
    )
