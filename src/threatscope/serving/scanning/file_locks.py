"""Takes a file for a scan's output, unless that would cost somebody their data."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from threatscope.core.errors import UsageError


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a terminal, such as /dev/stdout, which can only be written from start to end."""
    return path.exists() and not path.is_file()


def refuse_foreign(path: Path, beginning: bytes) -> None:
    """A scan's files start with `beginning`, or were cut short in it. Any other may be somebody's labels."""
    if path.is_file():
        with path.open("rb") as file:
            if not beginning.startswith(file.read(len(beginning))):
                raise UsageError(f"{path} exists, and no scan wrote it. Give another name.")
            _lock(file, path, fcntl.LOCK_SH)


def claim(path: Path) -> BinaryIO:
    """Opens it to read and write, with its content left alone. No other scan can claim it until it is closed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("ab").close()
    file = path.open("r+b")
    _lock(file, path, fcntl.LOCK_EX)
    return file


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A claimed, empty file that takes the place of `path` at the end of the block, and stays open.

    Until then, a kill leaves `path` as it was.
    """
    target = path.resolve()
    partial = target.with_name(f".{target.name}.partial")
    file = claim(partial)
    try:
        file.truncate()
        partial.chmod(target.stat().st_mode)
        yield file
        file.flush()
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def unused_name(path: Path) -> Path:
    """`found-2.json` for `found.json`, or the first higher number that is free."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(candidate for candidate in numbered if not candidate.exists())


def _lock(file: BinaryIO, path: Path, mode: int) -> None:
    with suppress(OSError):  # Some network shares have no locks.
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise UsageError(f"Another scan is writing {path}. Stop it, or give another name.") from None
