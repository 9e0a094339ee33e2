"""What there is to scan: files, folders and `s3://` prefixes, once or as files arrive."""

import os
import posixpath
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from threatscope.data import s3
from threatscope.data.formats.tree import list_files, suffix
from threatscope.errors import ImageError, ThreatscopeError, UsageError, listing
from threatscope.io.images import SUFFIXES, check_file_size, read_image_file
from threatscope.progress import say

VIDEO_SUFFIXES = {
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".wmv",
    ".flv",
    ".m2ts",
    ".3gp",
}
SETTLE_SECONDS = 1.0  # A watched file is taken once it has not changed for this long.


@dataclass(frozen=True)
class Item:
    source: str
    name: str = field(compare=False)  # Its path below what the user named.
    size: int = 0
    modified: float = 0.0

    @property
    def shown(self) -> str:
        return _as_text(self.source)

    @property
    def is_video(self) -> bool:
        return suffix(self.name) in VIDEO_SUFFIXES

    def read(self) -> bytes:
        if not s3.is_address(self.source):
            return read_image_file(Path(self.source))
        check_file_size(self.size)
        with self.opened() as file:
            return file.read()

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        remote = s3.is_address(self.source)
        with tempfile.SpooledTemporaryFile(64 << 20) if remote else Path(self.source).open("rb") as file:
            if remote:
                try:
                    s3.download(self.source, file)
                except ThreatscopeError as error:
                    raise ImageError(str(error)) from None
                file.seek(0)
            yield file  # type: ignore[misc]


def items(sources: Sequence[str]) -> list[Item]:
    """A file that is named is always taken. In a folder, images and videos are known by their suffixes."""
    found = []
    for source in sources:
        taken, others = _listed(source)
        if not taken:
            raise UsageError(f"{source} holds no images or videos.")
        _pass_over(source, others)
        found += taken
    return found


def arrivals(sources: Sequence[str]) -> Iterator[list[Item]]:
    """Without end: what is there, then whatever is added or replaced. Looking works on network shares too."""
    if files := [source for source in sources if not (s3.is_address(source) or Path(source).is_dir())]:
        raise UsageError(f"{files[0]} is no folder, so it cannot be watched.")
    before: set[Item] = set()
    done: set[Item] = set()
    listings, failing = {source: _listed(source) for source in sources}, set()
    for source, (_, others) in listings.items():
        _pass_over(source, others)
    while True:
        started = time.monotonic()
        for source, (_, others) in listings.items():
            try:
                listings[source] = _listed(source)
            except (OSError, ThreatscopeError) as error:  # A share or a store may come back.
                if source not in failing:
                    say(f"{source} cannot be listed, and will be tried again: {error}")
                failing.add(source)
            else:
                failing.discard(source)
                _pass_over(source, set(listings[source][1]) - set(others))
        now = [item for found, _ in listings.values() for item in found]
        pause = max(SETTLE_SECONDS, 2 * (time.monotonic() - started))
        if settled := [item for item in now if item in before and item not in done]:
            yield settled
        done, before = before.intersection(now), set(now)
        time.sleep(max(0.0, started + pause - time.monotonic()))


def _listed(source: str) -> tuple[list[Item], list[str]]:
    """What can be scanned, and the names of the rest."""
    if s3.is_address(source):
        found = [Item(one.address, one.name, one.size, one.modified) for one in s3.objects(source)]
        if [item.source for item in found] == [source]:
            return found, []
    elif Path(source).is_dir():
        found = [_local(os.path.join(source, name), name) for name in list_files(Path(source), any_name=True)]  # noqa: PTH118
    else:
        return [_local(source, posixpath.basename(source))], []
    known = SUFFIXES | VIDEO_SUFFIXES
    others = [item.name for item in found if suffix(item.name) not in known]
    return [item for item in found if suffix(item.name) in known], others


def _pass_over(source: str, names: Collection[str]) -> None:
    if names:
        say(f"{source}: passed over what is no image or video ({len(names):,}): {listing(sorted(names), 3)}.")


def _as_text(path: str) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _local(path: str, name: str) -> Item:
    try:
        facts = os.stat(path)  # noqa: PTH116
    except OSError:  # Reading it will say why.
        return Item(path, _as_text(name))
    return Item(path, _as_text(name), facts.st_size, facts.st_mtime)
