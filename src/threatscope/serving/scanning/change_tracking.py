"""Compares each listing of a watched source with the last, so that every version of every file is accounted for.

A new or changed file is pending until it has settled, which means that it has not changed for a second. Meanwhile it is
held open, so that it can still be scanned if it is removed before its turn.
"""

import logging
import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import Semaphore

from threatscope.io import s3
from threatscope.serving.scanning.items import FileVersion, HeldFile, Item, printable_path
from threatscope.serving.scanning.sources import SETTLE_SECONDS, Listing, classify_items, log_skipped

logger = logging.getLogger(__name__)

UNSETTLED_SECONDS = 30.0  # A file that keeps changing for this long is named in the log.
MOST_HELD = min(4096, os.sysconf("SC_OPEN_MAX") // 2)  # The most files that are kept open at one time.
OVERWRITTEN = "the file was overwritten before it was scanned"
UNMOUNTED = "the folder is on another file system than before, as after an unmount"


@dataclass
class _PendingFile:
    """A file that has been seen, and may not be whole yet."""

    item: Item
    seen_at: float
    changed_at: float
    was_logged: bool = False


class ChangeTracker:
    """Follows one watched folder or prefix, and calls `on_ready` with each item to scan or to report as an error.

    It holds new files open while `open_file_slots` has room. Whoever receives an item must call `close_held_file` when
    done with it.
    """

    def __init__(self, source: str, on_ready: Callable[[Item], None], open_file_slots: Semaphore) -> None:
        self.source = source
        self._on_ready = on_ready
        self._open_file_slots = open_file_slots
        self._is_remote = s3.is_address(source)
        self._is_first_listing = True
        self._pending: dict[str, _PendingFile] = {}  # The files that may still be being written, by path.
        self._settled: dict[str, FileVersion | None] = {}  # The version of each path that was last passed on.
        self._problems: dict[str, Item] = {}  # The paths that the last listing could not read.
        self._folders: dict[str, os.stat_result] = {}
        self._departed: list[_PendingFile] = []  # Pending files whose paths are gone, or lead to other files.
        self._logged_as_skipped: set[str] = set()

    def update(self, listing: Listing, now: float) -> None:
        """Take in one listing of the source. `now` is in seconds, on a clock that never goes back."""
        files = {item.source: item for item in listing.items if not item.problem}
        self._note_problems(listing)
        self._note_mounts(listing.folders)
        self._note_departures(files, now)
        # A backlog must leave room for the files that arrive while it is scanned.
        is_large_backlog = self._is_first_listing and len(files) > MOST_HELD // 2
        may_hold = not self._is_remote and not is_large_backlog
        for path, item in files.items():
            if path in self._pending:
                self._note_change(self._pending[path], item.version, now)
            elif path not in self._settled or self._settled[path] != item.version:
                held = self._hold_open(item) if may_hold else None
                self._pending[path] = _PendingFile(replace(item, watched=True, held=held), now, now)
        self._pass_on_settled(now)
        # What lies in a folder that cannot be listed need not be scanned again when that comes back.
        out_of_sight = tuple(self._problems)
        for path in self._settled.keys() - files.keys():
            if not path.startswith(out_of_sight):
                del self._settled[path]
                self._logged_as_skipped.discard(path)
        self._is_first_listing = False

    def unsettled(self) -> list[Item]:
        """Return the items that have been seen and not yet passed on. Any thread may call this."""
        return [pending.item for pending in [*self._departed, *self._pending.values()]]

    def _note_problems(self, listing: Listing) -> None:
        """Report each path that cannot be read, once for as long as its problem lasts."""
        problems = {item.source: item for item in listing.items if item.problem}
        for path, item in problems.items():
            if path not in self._problems:
                # It is logged at once, because its result may wait behind a backlog.
                logger.warning(f"{item.shown!r} cannot be watched, and will be tried again.")
                self._on_ready(item)
        for path in self._problems.keys() - problems.keys():
            if path in listing.folders or path == self.source:
                logger.info(f"{printable_path(path)!r} is being watched again.")
        self._problems = problems

    def _note_mounts(self, folders: dict[str, os.stat_result]) -> None:
        """Report a folder that was unmounted. An unmounted share leaves an empty folder, which lists without error."""
        for path, status in folders.items():
            before = self._folders.get(path, status)
            if before.st_dev != status.st_dev and not os.path.ismount(path):
                self._on_ready(Item(path, "", problem=UNMOUNTED))
            elif path == self.source and not os.path.samestat(before, status):
                logger.info(f"{printable_path(path)!r} was replaced. The folder that has this name is being watched.")
        self._folders = folders

    def _note_departures(self, files: dict[str, Item], now: float) -> None:
        """Handle the pending files that have left their paths. `files` is the listing, by path.

        One that was renamed is dropped, because it will be scanned under its new name. Any other is kept in
        `_departed`, to be scanned from its open file or reported as an error.
        """
        for path, pending in list(self._pending.items()):
            if path not in files or _identity(files[path]) != _identity(pending.item):
                self._departed.append(self._pending.pop(path))
        if not self._departed:
            return
        listed = {item.version.content for item in files.values() if item.version}
        identities = {_identity(item) for item in files.values()}
        remaining = []
        for pending in self._departed:
            item = pending.item
            with suppress(OSError):  # The error is reported when the file is read.
                if item.held and item.version:
                    version = item.held.version()
                    if version.content != item.version.content:
                        self._note_change(pending, version, now)
            was_renamed = pending.item.version is not None and pending.item.version.content in listed
            # Some programs reserve a name with an empty file, and then rename the real one over it.
            was_placeholder = item.held is not None and pending.item.size == 0 and item.source in files
            if was_renamed or was_placeholder:
                close_held_file(item, self._open_file_slots)
            elif not item.held and _has_temporary_name(item) and _identity(item) in identities:
                # The file grew between the listing and its rename; or a new file has the inode of a removed one.
                logger.info(f"{item.shown!r} went before it could be opened, and seems to have been renamed.")
            else:
                remaining.append(pending)
        self._departed = remaining

    def _note_change(self, pending: _PendingFile, version: FileVersion | None, now: float) -> None:
        """If a pending file has a new version, restart its wait, and report an earlier content that is lost."""
        item = pending.item
        if version == item.version:
            return
        pending.item = replace(item, version=version)
        pending.changed_at = now
        if item.held:
            with suppress(OSError):  # The error is reported when the file is read.
                if _was_overwritten(item.held, item.size, pending.item.size):
                    self._on_ready(Item(item.source, item.name, problem=OVERWRITTEN))
                item.held.take_sample()
        if now - pending.seen_at >= UNSETTLED_SECONDS and not pending.was_logged:
            pending.was_logged = True
            logger.info(f"{item.shown!r} keeps changing, and is not looked into until it stops.")

    def _hold_open(self, item: Item) -> HeldFile | None:
        """Open the file and checksum it. Return None if it cannot be opened, or too many files are open."""
        if item.version is None or not self._open_file_slots.acquire(blocking=False):
            return None
        try:
            held = HeldFile(item.source)
        except OSError:  # The error is reported when the file is read.
            self._open_file_slots.release()
            return None
        with suppress(OSError):
            held.take_sample()
        return held

    def _pass_on_settled(self, now: float) -> None:
        """Pass on the images and videos that have stopped changing, and log the other files as skipped."""
        settle_seconds = 0 if self._is_remote else SETTLE_SECONDS  # An S3 object appears whole.
        departed = [pending for pending in self._departed if now - pending.changed_at >= settle_seconds]
        present = [pending for pending in self._pending.values() if now - pending.changed_at >= settle_seconds]
        skipped = []
        for item in classify_items([pending.item for pending in departed + present]):
            if item.kind != "other":
                self._on_ready(item)
                continue
            close_held_file(item, self._open_file_slots)
            if item.source not in self._logged_as_skipped:
                skipped.append(item)
        log_skipped(self.source, [item.name for item in skipped])
        self._logged_as_skipped.update(item.source for item in skipped if item.source in self._pending)
        self._departed = [pending for pending in self._departed if now - pending.changed_at < settle_seconds]
        for pending in present:
            self._settled[pending.item.source] = pending.item.version
            del self._pending[pending.item.source]


def close_held_file(item: Item, open_file_slots: Semaphore) -> None:
    """Close the item's file if it was held open, and give its slot back."""
    if item.held:
        item.held.close()
        open_file_slots.release()


def _was_overwritten(held: HeldFile, earlier_size: int, size: int) -> bool:
    """Return whether a changed file has lost what it held, and has not just been written further."""
    if held.sampled_kind == "video":
        # A video's writer may move all that it wrote, to put an index in front. So only the size tells.
        return size < earlier_size
    return held.sampled_kind == "image" and held.was_overwritten()


def _has_temporary_name(item: Item) -> bool:
    """Return whether the name is hidden, or lacks the suffix of an image or a video, as `bag.png.part` does."""
    return item.kind_by_name == "other" or posixpath.basename(item.name).startswith(".")


def _identity(item: Item) -> int | str | None:
    return item.version.identity if item.version else None
