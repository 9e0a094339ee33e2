"""Opens the source of a dataset: a folder, a zip or an `s3://` prefix. The source is never written to."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.core.parallel import map_in_threads
from threatscope.core.progress import with_progress
from threatscope.datasets.formats.file_tree import decode_text
from threatscope.io import s3

MAX_FILES = 5_000_000
# Images hardly compress, and labels about tenfold.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 256 << 20
_ZIP_UTF8_FLAG = 0x800


@contextmanager
def open_source(source: str, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a local folder with the source's files.

    A zip or an S3 prefix is fetched to a temporary folder, inside `scratch` if that is given, and deleted on exit.
    """
    path = Path(source)
    if path.is_dir():
        yield path
        return
    if not s3.is_address(source) and not path.exists():
        raise UsageError(f"{source} does not exist. Give a folder, a zip or an s3:// prefix.")
    if path.is_file() and path.suffix.lower() != ".zip":
        raise UsageError(f"{source} is a file. Give the folder that holds images and labels, or a zip of it.")
    with tempfile.TemporaryDirectory(prefix="threatscope-", dir=scratch) as temporary:
        if path.is_file():
            _unzip(path, Path(temporary))
        else:
            _download(source, Path(temporary))
        yield Path(temporary)


def _safe_target(folder: Path, name: str, source: object) -> Path:
    """Return where the file `name` goes inside `folder`. Raises ThreatscopeError if it would leave the folder."""
    parts = PurePosixPath(name.replace("\\", "/"))
    if parts.is_absolute() or ".." in parts.parts or PureWindowsPath(name).drive:
        raise ThreatscopeError(f"{source} holds {name!r}, a path that leaves its folder. Pack the data again.")
    return folder / parts


def _check_room(source: object, folder: Path, files: int, size: int) -> None:
    """Raise ThreatscopeError if there are too many `files`, or if `size` bytes do not fit on the disk."""
    if files > MAX_FILES:
        raise ThreatscopeError(f"{source} holds {files:,} files, over the limit of {MAX_FILES:,}. Add it in parts.")
    free = shutil.disk_usage(folder).free
    if size > free:
        raise ThreatscopeError(f"{source} needs {size >> 20:,} MiB, but {folder.parent} has {free >> 20:,} MiB free.")


def _unzip(path: Path, folder: Path) -> None:
    """Unpack a zip into `folder`. Refuses one that expands too much, does not fit, or has a path that leaves it."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
            # zipfile reads no more of a member than its declared size.
            size = sum(member.file_size for member in members)
            if size > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size):
                raise ThreatscopeError(
                    f"{path} would unpack to {size >> 20:,} MiB, over the limit of {MAX_EXPANSION} times its size. "
                    "If you trust it, unpack it yourself and give the folder."
                )
            _check_room(path, folder, len(members), size)
            targets = [_safe_target(folder, _member_name(member), path) for member in members]
            for member, target in with_progress(zip(members, targets, strict=True), "Unpacking", len(members)):
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as packed, target.open("xb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
    except FileExistsError as error:
        raise ThreatscopeError(f"{path} holds {Path(error.filename).name} twice. Pack the data again.") from None
    except (zipfile.BadZipFile, RuntimeError, EOFError, zlib.error) as error:  # RuntimeError: it has a password.
        raise ThreatscopeError(
            f"{path} cannot be unpacked ({error}). Unpack it yourself and give the folder."
        ) from None


def _member_name(member: zipfile.ZipInfo) -> str:
    """Return a member's path. macOS writes names in UTF-8 without setting the flag that says so."""
    if member.flag_bits & _ZIP_UTF8_FLAG:
        return member.filename
    return decode_text(member.filename.encode("cp437"), "cp437")


def _download(address: str, folder: Path) -> None:
    """Download every object below an s3:// prefix into `folder`, in several threads."""
    targets = {s3_object: _safe_target(folder, s3_object.name, address) for s3_object in s3.list_objects(address)}
    if not targets:
        raise ThreatscopeError(f"{address} holds nothing. Give the prefix that has images and labels below it.")
    _check_room(address, folder, len(targets), sum(s3_object.size for s3_object in targets))

    def fetch(s3_object: s3.Object) -> None:
        targets[s3_object].parent.mkdir(parents=True, exist_ok=True)
        with targets[s3_object].open("wb") as file:
            s3.download(s3_object.address, file)

    for _ in map_in_threads(fetch, list(targets), "Downloading", s3.CONNECTIONS):
        pass
