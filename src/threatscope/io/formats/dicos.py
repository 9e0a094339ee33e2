"""Reads the 2-D X-ray (DX) images of DICOS. docs/dicos.md has the rules.

The window or lookup table that a file suggests for display is not applied. It may clip what a model needs to see, and
it may differ from file to file. The model's own window is used, as for any other format.
"""

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Pixels
from threatscope.io.bit_depth import scale_to_uint8
from threatscope.io.dicos.header import Header, read_header, wrong_class_error
from threatscope.io.dicos.pixel_data import find_pixel_data
from threatscope.io.dicos.storage_classes import X_RAY_CLASSES, read_storage_class
from threatscope.io.limits import damage_error, unsupported_error
from threatscope.io.picture import Picture, Samples, strips

# The channels that are stored for each value of PhotometricInterpretation.
_CHANNELS = {"MONOCHROME1": 1, "MONOCHROME2": 1, "PALETTE COLOR": 1, "RGB": 3}


def open_picture(encoded: bytes) -> Picture:
    """Read the header of the DICOS image in `encoded`, and check that all of its pixels are there. None is decoded."""
    storage_class = read_storage_class(encoded)
    if storage_class and storage_class not in X_RAY_CLASSES:
        raise wrong_class_error(storage_class)
    header = read_header(encoded)
    pixel_data = find_pixel_data(encoded, header)
    height, width, channels = pixel_data.shape
    colours = header.text("PhotometricInterpretation")
    if _CHANNELS.get(colours) != channels:
        raise unsupported_error(f"DICOS in {colours!r} with {channels} values a pixel")
    bits = _read_bits(header, pixel_data.dtype)
    is_signed = header.unsigned("PixelRepresentation") == 1
    is_grey = colours.startswith("MONOCHROME")
    slope, intercept = _read_rescale(header) if is_grey else (1.0, 0.0)
    is_rescaled = (slope, intercept) != (1, 0)
    inverted = is_grey and _is_inverted(header, colours)

    def read() -> Samples:
        values = _keep_stored_bits(pixel_data.decode(), bits, is_signed)
        values = values[..., 0] if channels == 1 else values
        if colours == "PALETTE COLOR":
            return Samples(_apply_palette(values, header))
        if is_rescaled:
            return Samples(_rescale(values, slope, intercept), inverted=inverted)
        is_unsigned = values.dtype.kind == "u"
        if is_unsigned and bits <= 8:
            return Samples(scale_to_uint8(values, 0, 2**bits - 1), inverted=inverted)
        return Samples(values, stated_white=2**bits - 1 if is_unsigned and bits < 16 else None, inverted=inverted)

    # The values without their unused bits, the rescaled values or a palette's colours, and the 8-bit result.
    per_value = pixel_data.dtype.itemsize + (4 if is_rescaled or colours == "PALETTE COLOR" else 0) + 2
    peak_bytes = pixel_data.decoding_bytes + per_value * width * height * channels
    return Picture(width, height, peak_bytes, read, pixel_data.end)


def _read_bits(header: Header, dtype: np.dtype[Any]) -> int:
    """Return how many of a value's low bits are in use."""
    if dtype.kind == "f":
        return 8 * dtype.itemsize
    bits = header.unsigned("BitsStored")
    high_bit = header.unsigned("HighBit")
    if not 0 < bits <= 8 * dtype.itemsize or high_bit != bits - 1:
        raise unsupported_error(f"DICOS with {bits} of {8 * dtype.itemsize} bits in use, up to the bit {high_bit}")
    return bits


def _read_rescale(header: Header) -> tuple[float, float]:
    """Return the slope and the intercept that turn a stored value into the one that is meant."""
    if "ModalityLUTSequence" in header.elements and header.elements.ModalityLUTSequence:
        raise unsupported_error("DICOS with a modality lookup table")
    slope = float(header.text("RescaleSlope") or 1)
    intercept = float(header.text("RescaleIntercept") or 0)
    if slope == 0 or not math.isfinite(slope + intercept):
        raise damage_error(f"its values are rescaled by the slope {slope:g} and the intercept {intercept:g}")
    return slope, intercept


def _is_inverted(header: Header, colours: str) -> bool:
    """Return whether the least value is white. MONOCHROME1 and INVERSE both say so, and do not cancel each other."""
    shape = header.text("PresentationLUTShape")
    if shape not in ("", "INVERSE") and (shape, colours) != ("IDENTITY", "MONOCHROME2"):
        raise unsupported_error(f"DICOS in {colours} with the PresentationLUTShape {shape!r}")
    return colours == "MONOCHROME1" or shape == "INVERSE"


def _keep_stored_bits(values: NDArray[Any], bits: int, is_signed: bool) -> NDArray[Any]:
    """Return integers without their unused high bits, which may hold anything, and with their sign."""
    if values.dtype.kind == "f":
        return values
    if is_signed:
        values = values.view(f"<i{values.itemsize}")
    unused_bits = 8 * values.itemsize - bits
    if unused_bits:
        values = values << unused_bits
        values >>= unused_bits
    return values


def _rescale(values: NDArray[Any], slope: float, intercept: float) -> NDArray[np.float32]:
    rescaled = np.empty(values.shape, np.float32)
    for strip in strips(values):
        with np.errstate(over="ignore", invalid="ignore"):  # Values that are not numbers are refused later.
            rescaled[strip] = values[strip].astype(np.float64) * slope + intercept
    return rescaled


def _apply_palette(indices: NDArray[Any], header: Header) -> Pixels:
    """Return RGB (H, W, 3). A value that the palette lacks is refused: it would take the colour of the nearest end."""
    pixels = np.empty((*indices.shape, 3), np.uint8)
    for channel, colour in enumerate(("Red", "Green", "Blue")):
        first_index, levels = _read_palette(header, colour)
        if indices.min() < first_index or indices.max() >= first_index + len(levels):
            raise damage_error("it has values that are not in its palette")
        for strip in strips(indices):
            pixels[..., channel][strip] = levels[indices[strip].astype(np.intp) - first_index]
    return pixels


def _read_palette(header: Header, colour: str) -> tuple[int, Pixels]:
    """Return the stored value that a palette's first entry stands for, and the entries of one colour in 8 bits."""
    descriptor = header.raw(f"{colour}PaletteColorLookupTableDescriptor")
    table = header.raw(f"{colour}PaletteColorLookupTableData")
    if len(descriptor) != 6 or not table:
        raise unsupported_error("DICOS with a palette that is missing or segmented")
    count, first_index, bits = struct.unpack("<3H", descriptor)
    count = count or 1 << 16
    if len(table) < 2 * count:
        return first_index, np.frombuffer(table, np.uint8, count)
    entries = np.frombuffer(table, "<u2", count)
    # Entries of 8 bits may lie in either half of a word.
    is_in_low_byte = bits == 8 and entries.max() <= 255
    return first_index, (entries if is_in_low_byte else entries >> 8).astype(np.uint8)
