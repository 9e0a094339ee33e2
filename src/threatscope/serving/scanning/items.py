"""One file or S3 object to scan: what kind it is, and how it is read without hanging or mixing two versions."""

import os
import posixpath
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import IO, NamedTuple, Self

from threatscope.core.errors import ImageError, ThreatscopeError
from threatscope.io import s3
from threatscope.io.dicos.storage_classes import DICOS_SUFFIXES
from threatscope.io.file_names import suffix
from threatscope.io.file_types import HEAD_BYTES, Kind, sniff
from threatscope.io.images import SUFFIXES
from threatscope.io.limits import MAX_FILE_BYTES, check_file_size
from threatscope.serving.scanning.checksums import Block, blocks_are_unchanged, checksum_blocks

VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv", ".m2ts", ".3gp",
}  # fmt: skip
LARGE_BYTES = 64 << 20  # A larger file is not read into memory on the word of its suffix.
IMAGE_BLOCKS = 256  # The most blocks of an image that are checksummed. They cover 16 MiB.
OTHER_BLOCKS = 4  # The same for any other file.
CHANGED = "the file changed before it was scanned to its end"


class FileVersion(NamedTuple):
    """What a listing says of a file, by which a later change is noticed. Times are in seconds since 1970."""

    size: int = 0
    modified: float = 0.0
    identity: int | str = 0  # Its inode, or an object's ETag.
    status_changed: float = 0.0  # Unlike `modified`, no program can set it back.

    @classmethod
    def from_stat(cls, status: os.stat_result) -> Self:
        """Return the version of a local file, from its `os.stat`."""
        return cls(status.st_size, status.st_mtime, status.st_ino, status.st_ctime)

    @property
    def content(self) -> tuple[int, float, int | str]:
        """The part of the version that a rename, a removal or a change of permissions leaves alone."""
        return self.size, self.modified, self.identity


class HeldFile:
    """A file that is kept open, so that it can still be read after it has been removed or replaced."""

    def __init__(self, path: str) -> None:
        self.descriptor = _open_without_waiting(path, os.O_RDONLY)
        self.sampled_kind: Kind | None = None
        self._sample: tuple[FileVersion | None, list[Block]] = None, []

    def version(self) -> FileVersion:
        """Return the file's present version."""
        return FileVersion.from_stat(os.fstat(self.descriptor))

    def take_sample(self) -> None:
        """Note the file's kind and checksums, with which `was_overwritten` later compares it."""
        version = self.version()
        self.sampled_kind = sniff(os.pread(self.descriptor, HEAD_BYTES, 0))
        most_blocks = IMAGE_BLOCKS if self.sampled_kind == "image" else OTHER_BLOCKS
        self._sample = version, checksum_blocks(self.descriptor, version.size, most_blocks)

    def was_overwritten(self) -> bool:
        """Return whether any sampled bytes have changed. A file that has only grown was not overwritten."""
        version, blocks = self._sample
        return self.version() != version and not blocks_are_unchanged(self.descriptor, blocks)

    def close(self) -> None:
        """Close the file."""
        os.close(self.descriptor)


@dataclass(frozen=True, slots=True)
class Item:
    """One thing that a listing found: a file or an S3 object, or a path that could not be read."""

    source: str  # Its path or `s3://` address.
    name: str  # Its path below what the user named.
    version: FileVersion | None = None  # None for what is no regular file.
    kind: Kind | None = None  # None until it is classified.
    problem: str | None = None  # Why it cannot be scanned, if that is known already.
    watched: bool = False  # Each version of a watched file is accounted for, so no later one may stand in for it.
    held: HeldFile | None = None  # The open file, if a watch is holding it.

    @property
    def shown(self) -> str:
        """The source as results and messages name it."""
        return printable_path(self.source)

    @property
    def size(self) -> int:
        """The size in bytes when it was listed, or 0 for what is no regular file."""
        return self.version.size if self.version else 0

    @property
    def modified(self) -> float:
        """The time of the last change when it was listed, in seconds since 1970."""
        return self.version.modified if self.version else 0.0

    @property
    def kind_by_name(self) -> Kind:
        """The kind that the suffix suggests."""
        ending = suffix(self.name)
        if ending in SUFFIXES:
            return "image"
        return "video" if ending in VIDEO_SUFFIXES else "other"

    def classify(self) -> "Item":
        """Return a copy with its `kind`, or with the `problem` that hides its kind.

        The first bytes decide, and the suffix where they are unknown. But an image's suffix is believed until the file
        is read, so that most files are opened only once.
        """
        if self.kind or self.problem:
            return self
        may_be_metadata = posixpath.basename(self.name).startswith("._")  # As macOS writes beside a file.
        may_be_report = suffix(self.name) in DICOS_SUFFIXES
        if self.kind_by_name == "image" and self.size < LARGE_BYTES and not (may_be_metadata or may_be_report):
            return replace(self, kind="image")
        try:
            return replace(self, kind=sniff(self._read_head()) or self.kind_by_name)
        except ImageError as error:
            return replace(self, problem=str(error))

    def read(self) -> bytes:
        """Return all bytes of an image's file. Raises `ImageError` if it is too large, unreadable or has changed."""
        if self.problem:
            raise ImageError(self.problem)
        check_file_size(self.size)
        with self.open() as file, _as_image_errors():
            content = file.read(-1 if self.version else MAX_FILE_BYTES + 1)
        check_file_size(len(content))
        return content

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield the open file. An S3 object is downloaded first.

        Raises `ImageError` if the file cannot be opened, or differs from its listing before or after the block.
        """
        with ExitStack() as stack:
            file: IO[bytes]
            if s3.is_address(self.source):
                file = stack.enter_context(tempfile.SpooledTemporaryFile(LARGE_BYTES))
                etag = str(self.version.identity) if self.version and self.watched else ""
                with _as_image_errors():
                    s3.download(self.source, file, etag)
                file.seek(0)
                yield file
            else:
                with _as_image_errors():
                    file = stack.enter_context(self._open_local())
                self._check_unchanged(file)
                yield file
                self._check_unchanged(file)

    def _open_local(self) -> IO[bytes]:
        """Open the file at its start. If `--watch` holds it open, use that descriptor: the path may be gone."""
        if held := self.held:
            os.lseek(held.descriptor, 0, os.SEEK_SET)
            return open(self.source, "rb", opener=lambda *_: os.dup(held.descriptor))
        return open(self.source, "rb", opener=_open_without_waiting)

    def _read_head(self) -> bytes:
        with _as_image_errors():
            if s3.is_address(self.source):
                return s3.first_bytes(self.source, HEAD_BYTES) if self.size else b""
            with self._open_local() as file:
                return file.read(HEAD_BYTES)

    def _check_unchanged(self, file: IO[bytes]) -> None:
        if self.version is None:
            return
        with _as_image_errors():
            current = FileVersion.from_stat(os.fstat(file.fileno()))
            is_later_version = self.watched and current != self.version
            replaced = self.held.was_overwritten() if self.held else is_later_version
        if replaced or (current.size, current.modified) != (self.size, self.modified):
            raise ImageError(CHANGED)


def printable_path(path: str) -> str:
    """Return the path with escapes for any bytes that are not UTF-8, so that it can be printed and put in JSON."""
    return os.fsencode(path).decode(errors="backslashreplace")


def unreadable_message(error: OSError) -> str:
    """Return the text of the `error` result for a file that the operating system would not read."""
    return f"the file cannot be read ({error.strerror})"


def _open_without_waiting(path: str, flags: int) -> int:
    """Open a file and return its descriptor. A plain `open` waits for ever on a pipe that nobody writes to."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        os.set_blocking(descriptor, True)
    return descriptor


@contextmanager
def _as_image_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ImageError(unreadable_message(error)) from None
    except ThreatscopeError as error:
        raise ImageError(str(error)) from None
