"""Lists files, folders and `s3://` prefixes. Whatever is in one becomes an item, also if it cannot be read."""

import logging
import os
import posixpath
import stat
import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.core.parallel import map_in_threads
from threatscope.io import s3
from threatscope.serving.scanning.items import Item, Version, as_text, cannot_be_read

logger = logging.getLogger(__name__)

SETTLE_SECONDS = 1.0  # A file counts as whole once it has not changed for this long.
NO_FILE = "it is a pipe, a socket or a device, not a file"


@dataclass
class Listing:
    items: list[Item] = field(default_factory=list)  # Sorted by name, and not yet classified.
    folders: dict[str, os.stat_result] = field(default_factory=dict)  # Those that could be listed, by path.


def items(sources: Sequence[str]) -> list[Item]:
    """The images and videos, and all that cannot be read. The rest is counted on standard error."""
    found = []
    newest = 0.0
    for source in sources:
        listed = classified(_listed_once(source))
        pass_over(source, [item.name for item in listed if item.kind == "other"])
        taken = [item for item in listed if item.kind != "other"]
        if not taken:
            raise UsageError(f"{source} holds no images or videos.")
        if not s3.is_address(source):
            newest = max(newest, *(item.modified for item in taken))
        found += taken
    # A file that is still being written then differs from its listing when it is read.
    time.sleep(min(max(newest + SETTLE_SECONDS - time.time(), 0), SETTLE_SECONDS))
    return found


def classified(listed: Sequence[Item]) -> list[Item]:
    """Each item of one source with its kind. Objects are asked for several at a time."""
    if listed and s3.is_address(listed[0].source):
        return list(map_in_threads(Item.classified, listed, threads=s3.CONNECTIONS))
    return [item.classified() for item in listed]


def pass_over(source: str, names: Collection[str]) -> None:
    if names:
        shown = format_list(map(repr, sorted(names)), 3)
        logger.info(f"{as_text(source)}: passed over what is no image or video ({len(names):,}): {shown}.")


def list_source(source: str) -> Listing:
    """All that is below a folder or a prefix, hidden or not."""
    return _list_prefix(source) if s3.is_address(source) else _list_folder(source)


def _listed_once(source: str) -> list[Item]:
    if s3.is_address(source) or os.path.isdir(source):  # noqa: PTH112 (`Path.is_dir` raises without permission.)
        listed = list_source(source).items
        if [item.source for item in listed] != [source]:
            return listed
        named = listed[0].classified()
    else:
        named = _named_file(source).classified()
    # A file that is named gets a line, whatever it is.
    return [replace(named, kind="image") if named.kind == "other" else named]


def _named_file(path: str) -> Item:
    item = Item(path, as_text(posixpath.basename(path)))
    try:
        status = Path(path).stat()
    except OSError as error:
        return replace(item, problem=cannot_be_read(error))
    if stat.S_ISFIFO(status.st_mode):  # Such as /dev/stdin. It can be read only once.
        return replace(item, kind=item.kind_by_name)
    if not stat.S_ISREG(status.st_mode):
        return replace(item, problem=NO_FILE)
    return replace(item, version=Version.of(status))


def _list_prefix(address: str) -> Listing:
    try:
        objects = s3.list_objects(address, any_key=True)
    except ThreatscopeError as error:
        return Listing([Item(address, "", problem=str(error))])
    return Listing(
        [Item(found.address, found.name, Version(found.size, found.modified, found.etag)) for found in objects]
    )


def _list_folder(root: str) -> Listing:
    """Links are followed. A folder is listed once, by its own name if it can be; other links to it are counted."""
    found = Listing()
    visited = set()
    waiting = deque([(root, "")])
    while waiting:
        folder, name = waiting.popleft()
        try:
            if (real_path := os.path.realpath(folder)) in visited:
                found.items.append(Item(folder, name, kind="other"))
                continue
            visited.add(real_path)
            status = Path(folder).stat()
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            found.items.append(Item(folder, name, problem=f"the folder cannot be listed ({error.strerror})"))
            continue
        found.folders[folder] = status
        prefix = name and f"{name}/"
        for entry in entries:
            entry_name = prefix + as_text(entry.name)
            if item := _file_item(entry, entry_name):
                found.items.append(item)
            elif entry.is_symlink():
                waiting.append((entry.path, entry_name))
            else:
                waiting.appendleft((entry.path, entry_name))
    found.items.sort(key=lambda item: item.name)
    return found


def _file_item(entry: os.DirEntry[str], name: str) -> Item | None:
    """None for a folder."""
    try:
        status = entry.stat()
    except OSError as error:
        if os.path.islink(entry.path):  # noqa: PTH114 (`Path.is_symlink` raises without permission.)
            return Item(entry.path, name, problem=f"the link cannot be followed ({error.strerror})")
        if isinstance(error, FileNotFoundError):  # It went a moment ago. A watch may find it under another name.
            return Item(entry.path, name, Version(identity=entry.inode()))
        return Item(entry.path, name, problem=cannot_be_read(error))
    if stat.S_ISREG(status.st_mode):
        return Item(entry.path, name, Version.of(status))
    if stat.S_ISDIR(status.st_mode):
        return None
    special = Item(entry.path, name)
    return replace(special, kind="other") if special.kind_by_name == "other" else replace(special, problem=NO_FILE)
