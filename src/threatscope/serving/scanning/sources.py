"""Lists the files, folders and `s3://` prefixes to scan. Everything in them becomes an `Item`, even if unreadable."""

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
from threatscope.serving.scanning.items import FileVersion, Item, printable_path, unreadable_message

logger = logging.getLogger(__name__)

SETTLE_SECONDS = 1.0  # A file counts as whole once it has not changed for this long.
NO_FILE = "it is a pipe, a socket or a device, not a file"


@dataclass
class Listing:
    """What one folder or prefix held at one moment."""

    items: list[Item] = field(default_factory=list)  # Sorted by name, and not yet classified.
    folders: dict[str, os.stat_result] = field(default_factory=dict)  # Those that could be listed, by path.


def list_items(sources: Sequence[str]) -> list[Item]:
    """Return the images and videos of all sources, and everything that cannot be read. Other files are only logged.

    Raises `UsageError` for a source that has nothing to scan.
    """
    items = []
    newest_time = 0.0
    for source in sources:
        listed = classify_items(_list_for_scan(source))
        log_skipped(source, [item.name for item in listed if item.kind == "other"])
        scannable = [item for item in listed if item.kind != "other"]
        if not scannable:
            raise UsageError(f"{source} holds no images or videos.")
        if not s3.is_address(source):
            newest_time = max(newest_time, *(item.modified for item in scannable))
        items += scannable
    # After this wait, a file that is still being written differs from its listing, and so is refused when it is read.
    seconds_to_settle = newest_time + SETTLE_SECONDS - time.time()
    time.sleep(min(max(seconds_to_settle, 0), SETTLE_SECONDS))
    return items


def classify_items(listed: Sequence[Item]) -> list[Item]:
    """Return each item of one source with its kind. S3 objects are asked for their first bytes several at a time."""
    if listed and s3.is_address(listed[0].source):
        return list(map_in_threads(Item.classify, listed, threads=s3.CONNECTIONS))
    return [item.classify() for item in listed]


def log_skipped(source: str, names: Collection[str]) -> None:
    """Log how many files of a source are neither images nor videos, and name the first few."""
    if names:
        shown = format_list(map(repr, sorted(names)), 3)
        logger.info(f"{printable_path(source)}: passed over what is no image or video ({len(names):,}): {shown}.")


def list_source(source: str) -> Listing:
    """List everything below a folder or a prefix, hidden or not."""
    return _list_prefix(source) if s3.is_address(source) else _list_folder(source)


def _list_for_scan(source: str) -> list[Item]:
    """List a source that may also be a single file or object."""
    if s3.is_address(source) or os.path.isdir(source):  # noqa: PTH112 (`Path.is_dir` raises without permission.)
        listed = list_source(source).items
        if [item.source for item in listed] != [source]:
            return listed
        named = listed[0].classify()  # The address is that of one object, or the source itself cannot be listed.
    else:
        named = _named_file(source).classify()
    # A file that the user named gets a result, whatever it is.
    return [replace(named, kind="image") if named.kind == "other" else named]


def _named_file(path: str) -> Item:
    """Return the item for a path that the user named, and that is no folder."""
    item = Item(path, printable_path(posixpath.basename(path)))
    try:
        status = Path(path).stat()
    except OSError as error:
        return replace(item, problem=unreadable_message(error))
    if stat.S_ISFIFO(status.st_mode):  # Such as /dev/stdin. It can be read only once.
        return replace(item, kind=item.kind_by_name)
    if not stat.S_ISREG(status.st_mode):
        return replace(item, problem=NO_FILE)
    return replace(item, version=FileVersion.from_stat(status))


def _list_prefix(address: str) -> Listing:
    try:
        objects = s3.list_objects(address, any_key=True)
    except ThreatscopeError as error:
        return Listing([Item(address, "", problem=str(error))])
    return Listing(
        [Item(entry.address, entry.name, FileVersion(entry.size, entry.modified, entry.etag)) for entry in objects]
    )


def _list_folder(root: str) -> Listing:
    """List a folder and all below it, following links.

    Each folder is listed once, under its real name if it has one here. Further links to it are items of the kind
    `other`.
    """
    listing = Listing()
    visited = set()
    waiting = deque([(root, "")])
    while waiting:
        folder, name = waiting.popleft()
        try:
            real_path = os.path.realpath(folder)
            if real_path in visited:
                listing.items.append(Item(folder, name, kind="other"))
                continue
            visited.add(real_path)
            status = Path(folder).stat()
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            listing.items.append(Item(folder, name, problem=f"the folder cannot be listed ({error.strerror})"))
            continue
        listing.folders[folder] = status
        prefix = f"{name}/" if name else ""
        for entry in entries:
            entry_name = prefix + printable_path(entry.name)
            if item := _file_item(entry, entry_name):
                listing.items.append(item)
            elif entry.is_symlink():  # Links wait until the real folders have been listed.
                waiting.append((entry.path, entry_name))
            else:
                waiting.appendleft((entry.path, entry_name))
    listing.items.sort(key=lambda item: item.name)
    return listing


def _file_item(entry: os.DirEntry[str], name: str) -> Item | None:
    """Return the item for an entry of a folder, or None if the entry is a folder itself."""
    try:
        status = entry.stat()
    except OSError as error:
        if os.path.islink(entry.path):  # noqa: PTH114 (`Path.is_symlink` raises without permission.)
            return Item(entry.path, name, problem=f"the link cannot be followed ({error.strerror})")
        if isinstance(error, FileNotFoundError):  # It went a moment ago. A watch may find it under another name.
            return Item(entry.path, name, FileVersion(identity=entry.inode()))
        return Item(entry.path, name, problem=unreadable_message(error))
    if stat.S_ISREG(status.st_mode):
        return Item(entry.path, name, FileVersion.from_stat(status))
    if stat.S_ISDIR(status.st_mode):
        return None
    special = Item(entry.path, name)
    return replace(special, kind="other") if special.kind_by_name == "other" else replace(special, problem=NO_FILE)
