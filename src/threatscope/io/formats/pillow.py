"""What the readers take from Pillow: headers, orientation, and the pixels of simple formats."""

import io
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from threatscope.core.errors import ImageError
from threatscope.io.limits import SEVERAL_FRAMES, damage_error
from threatscope.io.picture import Samples, split_alpha, strips

BYTES_PER_PIXEL = 8  # Up to 4 in Pillow's image, and 4 in the array.

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is our limit.


def open_header(encoded: bytes, format_name: str) -> ImageFile.ImageFile:
    """Return a Pillow image whose header has been read, and whose pixels have not. `format_name` is Pillow's."""
    try:
        return Image.open(io.BytesIO(encoded), formats=[format_name])
    # Ultralytics wraps Image.open, and answers a file that cannot be opened by importing a plugin.
    except (UnidentifiedImageError, ImportError):
        raise damage_error(f"its {format_name} header cannot be read") from None


def check_single_frame(image: Image.Image) -> None:
    """Refuse an animation, because a decision on its first frame would pass for a decision on all."""
    if getattr(image, "is_animated", False):
        raise ImageError(SEVERAL_FRAMES)


def read_orientation(image: Image.Image) -> int:
    """Return the image's EXIF orientation, from 1 to 8. A missing or invalid one is 1, which is upright."""
    # The PNG plugin's own method would decode the picture first.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def read_samples(image: Image.Image) -> Samples:
    """Decode the image, whatever its mode, to grey or RGB values and any alpha."""
    image.load()
    if image.mode.startswith(("I", "F")) or (image.mode == "L" and not image.has_transparency_data):
        mode = image.mode
    elif image.mode in ("LA", "La"):
        mode = "LA"
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
    return split_alpha(to_array(image, mode))


def to_array(image: Image.Image, mode: str) -> NDArray[Any]:
    """Return the image in Pillow's `mode` as an array (H, W) or (H, W, C).

    It is converted in strips, because Pillow makes an array through two more copies of the whole image.
    """

    def convert_part(box: tuple[int, int, int, int]) -> NDArray[Any]:
        part = image.crop(box)
        return np.asarray(part if part.mode == mode else part.convert(mode))

    corner = convert_part((0, 0, 1, 1))
    values = np.empty((image.height, image.width, *corner.shape[2:]), corner.dtype)
    for rows, columns in strips(values):
        box = columns.start, rows.start, min(columns.stop, image.width), min(rows.stop, image.height)
        values[rows, columns] = convert_part(box)
    return values
