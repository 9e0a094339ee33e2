"""The one image decoder. Whatever a file holds, the result is upright, 8-bit, and grey (H, W) or RGB (H, W, 3)."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from threatscope.errors import ImageError

Pixels = NDArray[np.uint8]

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 1 << 30
# Those of the second line cannot be decoded. They count as images so that they are reported, not passed over.
SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".avif", ".pgm", ".ppm",
    ".heic", ".heif", ".jp2", ".jxl", ".dng", ".dcm", ".dcs",
}  # fmt: skip
THUMBNAIL = 48

# Content decides, not the file's name. Formats that Pillow hands to another program, such as EPS, are left out.
_FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "AVIF", "PPM"]
# A few spare bytes before a marker are a camera's padding. A hundred are picture that was never used.
_LOST_DATA = re.compile(
    r"(?i)premature end|bad Huffman|bad arithmetic|instead of RST|\d{3} extraneous bytes before marker 0xd[0-79]"
)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is our limit.


@dataclass(frozen=True)
class Facts:
    """What ingest needs to know of an image. Sizes are upright."""

    width: int
    height: int
    orientation: int
    white: float | None  # For more than 8 bits: the top of the bit depth that its values use.
    thumbnail: Pixels


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageError(f"the file has {size >> 20:,} MiB, over the limit of {MAX_FILE_BYTES >> 20:,} MiB")


def read_image_file(path: Path) -> bytes:
    try:
        check_file_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"the file cannot be read ({error.strerror})") from None


def decode(encoded: bytes, window: Sequence[float] | None = None) -> Pixels:
    """`window` is the (black, white) of images with more than 8 bits; without it, their own bit depth is used."""
    if b"Exif" not in encoded and b"Orientation" not in encoded and (pixels := _jpeg(encoded)) is not None:
        return pixels  # Nothing says that it is turned, so Pillow need not read its header.
    with _opened(encoded) as image:
        return _pixels(_loaded(image, encoded), _deep_colour(image, encoded), window)[0]


def decode_reduced(
    encoded: bytes, window: Sequence[float] | None, longer_side: Callable[[int, int], int]
) -> tuple[Pixels, tuple[int, int]]:
    """As `decode`, but a JPEG only as large as `longer_side(width, height)` needs. Also returns its full size."""
    with _opened(encoded) as image:
        deep, size_wh = _deep_colour(image, encoded), _upright_size(image)
        return _pixels(_loaded(image, encoded, max(size_wh) // longer_side(*size_wh)), deep, window)[0], size_wh


def from_pillow(image: Image.Image, window: Sequence[float] | None = None) -> Pixels:
    with _as_image_errors():
        return _pixels(_checked(image), None, window)[0]


def from_array(values: NDArray[Any], window: Sequence[float] | None = None) -> Pixels:
    """A grey, RGB or RGBA array of any depth."""
    channels = values.shape[2] if values.ndim == 3 else 1
    if values.ndim not in (2, 3) or channels not in (1, 3, 4) or not values.size or values.dtype.kind not in "uif":
        raise ImageError(f"an array of {values.dtype} with shape {values.shape} is not a grey, RGB or RGBA image")
    _check_size(*values.shape[1::-1])
    values = values[..., 0] if values.ndim == 3 and channels == 1 else values
    if values.dtype != np.uint8:
        return _windowed(values, window)[0]
    return from_pillow(Image.fromarray(values)) if channels == 4 else np.ascontiguousarray(values)


def inspect(encoded: bytes) -> Facts:
    """Decodes the whole file, so that damage is found, but a JPEG only at reduced size."""
    with _opened(encoded) as image:
        deep = _deep_colour(image, encoded)
        (width, height), orientation = _upright_size(image), _orientation(image)
        loaded = _loaded(image, encoded, min(width, height) // (2 * THUMBNAIL) * (orientation == 1), grey=True)
        pixels, white = _pixels(loaded, deep, None)
    grey = Image.fromarray(pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    # A reduced JPEG is rounded up to whole pixels; `extent` is the part of it that is picture.
    factor = round(width / grey.width)
    extent = (0, 0, width / factor, height / factor)
    thumbnail = grey.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR, extent)
    return Facts(width, height, orientation, white, np.asarray(thumbnail))


def _loaded(image: Image.Image, encoded: bytes, reduction: int = 1, grey: bool = False) -> Image.Image:
    """The image itself, unless it is a JPEG. That is decoded at up to `reduction` times less than its size."""
    if (pixels := _jpeg(encoded, reduction, grey)) is None:
        if image.format in ("JPEG", "MPO"):
            _refuse_lost_part(encoded)
        return image
    loaded = Image.fromarray(pixels)
    loaded.info = image.info  # Its orientation.
    return loaded


def _jpeg(encoded: bytes, reduction: int = 1, grey: bool = False) -> Pixels | None:
    """Pillow's very pixels, faster. Pillow also fills a lost part with grey in silence, which could hide a threat.

    None leaves it to Pillow: another format, CMYK, or a harmless flaw.
    """
    if not encoded.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, stored, _ = simplejpeg.decode_jpeg_header(encoded)
        _check_size(width, height)
        if stored in ("CMYK", "YCCK"):
            return None
        factor = max(own for own in (1, 2, 4, 8) if own <= max(1, min(reduction, min(width, height) // 8)))
        grey = stored == "Gray" or (grey and stored == "YCbCr")
        least = {"min_width": -(-width // factor), "min_height": -(-height // factor)} if factor > 1 else {}
        pixels = simplejpeg.decode_jpeg(encoded, "GRAY" if grey else "RGB", strict=True, **least)
    except (ValueError, KeyError) as error:
        if _LOST_DATA.search(str(error)):
            raise ImageError(f"the image is damaged ({error})") from None
        return None
    return pixels[..., 0] if grey else pixels


def _refuse_lost_part(jpeg: bytes) -> None:
    """libjpeg reports only a file's first flaw, so a harmless one hides the rest. FFmpeg reads on."""
    import av

    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode"}
    try:
        decoder.decode(av.Packet(jpeg))
    except av.InvalidDataError:
        raise ImageError("the image is damaged (a part of it is missing)") from None
    except av.FFmpegError:  # A rare kind of JPEG that only libjpeg knows.
        return


@contextmanager
def _opened(encoded: bytes) -> Iterator[Image.Image]:
    if not encoded:
        raise ImageError("the file is empty")
    with _as_image_errors(), Image.open(io.BytesIO(encoded), formats=_FORMATS) as image:
        yield _checked(image)


def _checked(image: Image.Image) -> Image.Image:
    _check_size(*image.size)
    # A decision on the first frame would pass for a decision on all. An MPO's others are previews.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise ImageError("the file holds several frames or pages; save each as an image of its own")
    return image


@contextmanager
def _as_image_errors() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
    # Ultralytics wraps Image.open, and answers a file that is no image by importing a plugin.
    except (UnidentifiedImageError, ImportError):
        raise ImageError("the file is not an image in a format that can be read") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged files.
        raise ImageError(f"the image is damaged ({error})") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(f"the image is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels")


def _orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _upright_size(image: Image.Image) -> tuple[int, int]:
    turned = _orientation(image) >= 5 and image.format != "TIFF"  # Pillow gives a TIFF's size upright already.
    return (image.height, image.width) if turned else image.size


def _deep_colour(image: Image.Image, encoded: bytes) -> NDArray[Any] | None:
    """16-bit colour, of which Pillow keeps only the high byte. Only an image that is not yet loaded tells."""
    if image.mode not in ("RGB", "RGBA") or not re.search(r";16[BLN]", str(getattr(image, "tile", ""))):
        return None
    values = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    if values is None:
        raise ImageError("the image is damaged")
    return values


def _pixels(
    image: Image.Image, deep: NDArray[Any] | None, window: Sequence[float] | None
) -> tuple[Pixels, float | None]:
    if deep is not None:
        return _windowed(deep, window)
    image.load()
    if _orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return _windowed(np.asarray(image), window)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB")), None


def _windowed(values: NDArray[Any], window: Sequence[float] | None) -> tuple[Pixels, float]:
    values = values[..., :3] if values.ndim == 3 else values
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ImageError("the image has values that are not numbers")
    # Not the maximum: one hot pixel would turn a 12-bit scan almost black.
    peak = float(np.quantile(values[:: 1 + len(values) // 256], 0.999, method="higher"))
    own_white = 1.0 if peak <= 1 and values.dtype.kind == "f" else 2.0 ** max(8, math.ceil(peak).bit_length()) - 1
    black, white = window or (0.0, own_white)
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return np.rint(scaled.clip(0, 255)).astype(np.uint8), own_white
