"""The limits on an image's size, and the errors with which the readers refuse a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from threatscope.core.errors import ImageError
from threatscope.core.extras import describe_missing_library

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 1 << 30
MAX_DECODING_BYTES = 1280 << 20

NOT_AN_IMAGE = "the file is not an image in a format that can be read"
SEVERAL_FRAMES = "the file holds several frames or pages; save each as an image of its own"


class MissingLibraryError(ImageError):
    """An image needs a library that is not installed, so nothing is known of it."""


def damage_error(detail: object) -> ImageError:
    """Return the error for a file that is cut short or corrupt."""
    return ImageError(f"the image is damaged ({detail})")


def unsupported_error(detail: object) -> ImageError:
    """Return the error for a sound file of a kind that cannot be decoded."""
    return ImageError(f"the image is of an unsupported kind ({detail}); save it as a grey or RGB PNG")


def check_size(width: int, height: int) -> None:
    """Raise `ImageError` if an image or a video's frame has too many pixels."""
    if width * height > MAX_PIXELS:
        raise ImageError(f"the image is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels")


def check_memory(needed_bytes: int) -> None:
    """Raise `ImageError` if decoding would take too much memory."""
    if needed_bytes > MAX_DECODING_BYTES:
        raise ImageError(
            f"decoding the image would take {needed_bytes >> 20:,} MiB, over the limit of "
            f"{MAX_DECODING_BYTES >> 20:,} MiB; save it in parts, or with fewer bits"
        )


def check_file_size(size: int) -> None:
    """Raise `ImageError` if a file of `size` bytes is too large to be read."""
    if size > MAX_FILE_BYTES:
        raise ImageError(f"the file has {size >> 20:,} MiB, over the limit of {MAX_FILE_BYTES >> 20:,} MiB")


def read_image_file(path: Path) -> bytes:
    """Return the file's bytes. Raises `ImageError` if it is too large or cannot be read."""
    try:
        check_file_size(path.stat().st_size)
        with path.open("rb", buffering=0) as file:  # A buffer would only cost more system calls.
            return file.read()
    except OSError as error:
        raise ImageError(f"the file cannot be read ({error.strerror})") from None
    except ValueError as error:  # No file can have this name.
        raise ImageError(f"the file cannot be read ({error})") from None


@contextmanager
def translate_errors() -> Iterator[None]:
    """Turn whatever a decoding library raises into an `ImageError`."""
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise ImageError("there is not enough memory to decode the image") from None
    except UnidentifiedImageError:
        raise ImageError(NOT_AN_IMAGE) from None
    except ImportError as error:
        raise MissingLibraryError(f"decoding the image needs {describe_missing_library(error)}") from None
    except NotImplementedError as error:
        raise unsupported_error(error) from None
    except Exception as error:  # Decoders raise many kinds of error on damaged files.
        raise damage_error(error) from None
