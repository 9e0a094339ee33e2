"""One file or object to scan: what kind it is, and how it is read without hanging or mixing two versions."""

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
from threatscope.io.file_names import suffix
from threatscope.io.file_types import HEAD_BYTES, Kind, sniff
from threatscope.io.images import SUFFIXES
from threatscope.io.limits import MAX_FILE_BYTES, check_file_size
from threatscope.serving.scanning.checksums import Block, fingerprint, still_holds

VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv", ".m2ts", ".3gp",
}  # fmt: skip
LARGE_BYTES = 64 << 20  # A larger file is not read into memory on the word of its suffix.
IMAGE_BLOCKS, OTHER_BLOCKS = 256, 4  # The most blocks in a fingerprint. 256 cover an image of 16 MiB.
CHANGED = "the file changed before it was scanned to its end"


class Version(NamedTuple):
    """What a listing says of a file. Times are in seconds since 1970."""

    size: int = 0
    modified: float = 0.0
    identity: int | str = 0  # Its inode, or an object's ETag.
    status_changed: float = 0.0  # Unlike `modified`, no program can set it back.

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_mtime, status.st_ino, status.st_ctime)

    @property
    def content(self) -> tuple[int, float, int | str]:
        """The part that a rename, a removal or a change of permissions leaves alone."""
        return self.size, self.modified, self.identity


class HeldFile:
    """A file that is kept open, so that it can still be read after it has been removed or replaced."""

    def __init__(self, path: str) -> None:
        self.descriptor = _open_at_once(path, os.O_RDONLY)
        self.sampled_kind: Kind | None = None
        self._sample: tuple[Version | None, list[Block]] = None, []

    def version(self) -> Version:
        return Version.of(os.fstat(self.descriptor))

    def take_sample(self) -> None:
        """Note what the file holds, for `was_overwritten`."""
        version = self.version()
        self.sampled_kind = sniff(os.pread(self.descriptor, HEAD_BYTES, 0))
        most_blocks = IMAGE_BLOCKS if self.sampled_kind == "image" else OTHER_BLOCKS
        self._sample = version, fingerprint(self.descriptor, version.size, most_blocks)

    def was_overwritten(self) -> bool:
        """Whether any of the sample has changed. A file that has only grown was not overwritten."""
        version, blocks = self._sample
        return self.version() != version and not still_holds(self.descriptor, blocks)

    def close(self) -> None:
        os.close(self.descriptor)


@dataclass(frozen=True, slots=True)
class Item:
    source: str
    name: str  # Its path below what the user named.
    version: Version | None = None  # None for what is no regular file.
    kind: Kind | None = None  # None until it is classified.
    problem: str | None = None  # Why it cannot be scanned, if that is known already.
    watched: bool = False  # Each version of a watched file is accounted for, so no later one may stand in for it.
    held: HeldFile | None = None

    @property
    def shown(self) -> str:
        return as_text(self.source)

    @property
    def size(self) -> int:
        return self.version.size if self.version else 0

    @property
    def modified(self) -> float:
        return self.version.modified if self.version else 0.0

    @property
    def kind_by_name(self) -> Kind:
        ending = suffix(self.name)
        return "image" if ending in SUFFIXES else "video" if ending in VIDEO_SUFFIXES else "other"

    def classified(self) -> "Item":
        """With its kind, or with the problem that hides it. Content decides, and the suffix where content is unknown.

        An image's suffix is believed for the time being, so that most files are opened only once.
        """
        if self.kind or self.problem:
            return self
        may_be_metadata = posixpath.basename(self.name).startswith("._")
        if self.kind_by_name == "image" and self.size < LARGE_BYTES and not may_be_metadata:
            return replace(self, kind="image")
        try:
            return replace(self, kind=sniff(self._head()) or self.kind_by_name)
        except ImageError as error:
            return replace(self, problem=str(error))

    def read(self) -> bytes:
        """All of an image's file. Raises `ImageError`."""
        if self.problem:
            raise ImageError(self.problem)
        check_file_size(self.size)
        with self.opened() as file, _as_image_errors():
            content = file.read(-1 if self.version else MAX_FILE_BYTES + 1)
        check_file_size(len(content))
        return content

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """Raises `ImageError` if the file cannot be opened, or is not as it was listed, before or after its use."""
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
                    file = stack.enter_context(self._open())
                self._refuse_changed(file)
                yield file
                self._refuse_changed(file)

    def _open(self) -> IO[bytes]:
        if held := self.held:
            os.lseek(held.descriptor, 0, os.SEEK_SET)
            return open(self.source, "rb", opener=lambda *_: os.dup(held.descriptor))
        return open(self.source, "rb", opener=_open_at_once)

    def _head(self) -> bytes:
        with _as_image_errors():
            if s3.is_address(self.source):
                return s3.first_bytes(self.source, HEAD_BYTES) if self.size else b""
            with self._open() as file:
                return file.read(HEAD_BYTES)

    def _refuse_changed(self, file: IO[bytes]) -> None:
        if self.version is None:
            return
        with _as_image_errors():
            now = Version.of(os.fstat(file.fileno()))
            replaced = self.held.was_overwritten() if self.held else self.watched and now != self.version
        if replaced or (now.size, now.modified) != (self.size, self.modified):
            raise ImageError(CHANGED)


def as_text(path: str) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def cannot_be_read(error: OSError) -> str:
    return f"the file cannot be read ({error.strerror})"


def _open_at_once(path: str, flags: int) -> int:
    """A plain `open` waits for ever on a pipe that nobody writes to."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        os.set_blocking(descriptor, True)
    return descriptor


@contextmanager
def _as_image_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ImageError(cannot_be_read(error)) from None
    except ThreatscopeError as error:
        raise ImageError(str(error)) from None
