"""Opens a scan's output files with a lock, and refuses to overwrite a file that is not a scan's."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from threatscope.core.errors import UsageError


def is_stream(path: Path) -> bool:
    """Return whether the path is a pipe or a terminal, such as /dev/stdout, in which one cannot seek."""
    return path.exists() and not path.is_file()


def check_may_overwrite(path: Path, beginning: bytes) -> None:
    """Raise `UsageError` if the file exists and no scan wrote it, or if another scan is writing it.

    A scan's file starts with `beginning`, or was cut short within it. Any other may be somebody's labels.
    """
    if path.is_file():
        with path.open("rb") as file:
            if not beginning.startswith(file.read(len(beginning))):
                raise UsageError(f"{path} exists, and no scan wrote it. Give another name.")
            _lock(file, path, fcntl.LOCK_SH)


def open_locked(path: Path) -> BinaryIO:
    """Open or create a file to read and write, without emptying it. No other scan can open it until it is closed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("ab").close()
    file = path.open("r+b")
    _lock(file, path, fcntl.LOCK_EX)
    return file


@contextmanager
def open_replacement(path: Path) -> Iterator[BinaryIO]:
    """Yield a locked, empty file that takes the place of `path` at the end of the block, and stays open after it.

    Until then, a kill leaves `path` as it was.
    """
    target = path.resolve()
    partial = target.with_name(f".{target.name}.partial")
    file = open_locked(partial)
    try:
        file.truncate()
        partial.chmod(target.stat().st_mode)
        yield file
        file.flush()
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def unused_name(path: Path) -> Path:
    """Return `results-2.json` for `results.json`, or the first higher number that is free."""
    candidates = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(candidate for candidate in candidates if not candidate.exists())


def _lock(file: BinaryIO, path: Path, mode: int) -> None:
    with suppress(OSError):  # Some network shares have no locks.
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise UsageError(f"Another scan is writing {path}. Stop it, or give another name.") from None
