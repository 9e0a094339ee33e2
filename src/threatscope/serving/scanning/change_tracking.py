"""Compares one look at a watched source with the next, so that each version of each file is accounted for."""

import logging
import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import Semaphore

from threatscope.io import s3
from threatscope.serving.scanning.items import HeldFile, Item, Version, as_text
from threatscope.serving.scanning.sources import SETTLE_SECONDS, Listing, classified, pass_over

logger = logging.getLogger(__name__)

UNSETTLED_SECONDS = 30.0  # A file that keeps changing for this long is mentioned.
MOST_HELD = min(4096, os.sysconf("SC_OPEN_MAX") // 2)
OVERWRITTEN = "the file was overwritten before it was scanned"
UNMOUNTED = "the folder is on another file system than before, as after an unmount"


@dataclass
class _Arrival:
    """A file that has been seen, and may not be whole yet."""

    item: Item
    seen_at: float
    changed_at: float
    mentioned: bool = False


class Arrivals:
    """Calls `hand_over` with each item that is ready to be scanned, or is to be reported as an error.

    It keeps new files open while `slots` has room. Whoever is handed such an item must `release` it.
    """

    def __init__(self, source: str, hand_over: Callable[[Item], None], slots: Semaphore) -> None:
        self.source = source
        self._hand_over = hand_over
        self._slots = slots
        self._is_remote = s3.is_address(source)
        self._is_first_look = True
        self._arriving: dict[str, _Arrival] = {}  # By path, like the next three.
        self._settled: dict[str, Version | None] = {}
        self._problems: dict[str, Item] = {}
        self._folders: dict[str, os.stat_result] = {}
        self._departed: list[_Arrival] = []  # Their paths are gone, or lead to other files.
        self._counted: set[str] = set()

    def update(self, listing: Listing, now: float) -> None:
        """Takes in one look at the source. `now` is in seconds, on a clock that never goes back."""
        files = {item.source: item for item in listing.items if not item.problem}
        self._note_problems(listing)
        self._note_mounts(listing.folders)
        self._note_departures(files, now)
        # A backlog must leave room for the files that arrive while it is scanned.
        may_hold = not self._is_remote and not (self._is_first_look and len(files) > MOST_HELD // 2)
        for path, item in files.items():
            if path in self._arriving:
                self._note_change(self._arriving[path], item.version, now)
            elif path not in self._settled or self._settled[path] != item.version:
                held = self._hold(item) if may_hold else None
                self._arriving[path] = _Arrival(replace(item, watched=True, held=held), now, now)
        self._hand_over_settled(now)
        # What lies in a folder that cannot be listed need not be scanned again when that comes back.
        out_of_sight = tuple(self._problems)
        for path in self._settled.keys() - files.keys():
            if not path.startswith(out_of_sight):
                del self._settled[path]
                self._counted.discard(path)
        self._is_first_look = False

    def unsettled(self) -> list[Item]:
        """What has been seen and not handed over. Any thread may ask."""
        return [arrival.item for arrival in [*self._departed, *self._arriving.values()]]

    def _note_problems(self, listing: Listing) -> None:
        """Each is reported once, for as long as it lasts."""
        problems = {item.source: item for item in listing.items if item.problem}
        for path, item in problems.items():
            if path not in self._problems:
                logger.info(
                    f"{item.shown!r} cannot be watched, and will be tried again."
                )  # Its line may wait behind a backlog.
                self._hand_over(item)
        for path in self._problems.keys() - problems.keys():
            if path in listing.folders or path == self.source:
                logger.info(f"{as_text(path)!r} is being watched again.")
        self._problems = problems

    def _note_mounts(self, folders: dict[str, os.stat_result]) -> None:
        """An unmounted share leaves an empty folder behind, which can be listed without an error."""
        for path, status in folders.items():
            before = self._folders.get(path, status)
            if before.st_dev != status.st_dev and not os.path.ismount(path):
                self._hand_over(Item(path, "", problem=UNMOUNTED))
            elif path == self.source and not os.path.samestat(before, status):
                logger.info(f"{as_text(path)!r} was replaced. The folder that has this name is being watched.")
        self._folders = folders

    def _note_departures(self, files: dict[str, Item], now: float) -> None:
        for path, arrival in list(self._arriving.items()):
            if path not in files or _identity(files[path]) != _identity(arrival.item):
                self._departed.append(self._arriving.pop(path))
        if not self._departed:
            return
        listed = {item.version.content for item in files.values() if item.version}
        identities = {_identity(item) for item in files.values()}
        remaining = []
        for arrival in self._departed:
            item = arrival.item
            with suppress(OSError):  # Reading it will say why.
                if item.held and item.version and (version := item.held.version()).content != item.version.content:
                    self._note_change(arrival, version, now)
            was_renamed = arrival.item.version is not None and arrival.item.version.content in listed
            was_placeholder = item.held is not None and arrival.item.size == 0 and item.source in files
            if was_renamed or was_placeholder:
                release(item, self._slots)
            elif not item.held and _has_temporary_name(item) and _identity(item) in identities:
                # It grew between the look and the rename. But a new file may also have got the inode of a removed one.
                logger.info(f"{item.shown!r} went before it could be opened, and seems to have been renamed.")
            else:
                remaining.append(arrival)
        self._departed = remaining

    def _note_change(self, arrival: _Arrival, version: Version | None, now: float) -> None:
        item = arrival.item
        if version == item.version:
            return
        arrival.item = replace(item, version=version)
        arrival.changed_at = now
        if item.held:
            with suppress(OSError):  # Reading it will say why.
                # A video's writer may move all that it wrote, to put an index in front. So only its size tells.
                kind = item.held.sampled_kind
                if (kind == "image" and item.held.was_overwritten()) or (
                    kind == "video" and arrival.item.size < item.size
                ):
                    self._hand_over(Item(item.source, item.name, problem=OVERWRITTEN))
                item.held.take_sample()
        if now - arrival.seen_at >= UNSETTLED_SECONDS and not arrival.mentioned:
            arrival.mentioned = True
            logger.info(f"{item.shown!r} keeps changing, and is not looked into until it stops.")

    def _hold(self, item: Item) -> HeldFile | None:
        if item.version is None or not self._slots.acquire(blocking=False):
            return None
        try:
            held = HeldFile(item.source)
        except OSError:  # Reading it will say why.
            self._slots.release()
            return None
        with suppress(OSError):
            held.take_sample()
        return held

    def _hand_over_settled(self, now: float) -> None:
        seconds = 0 if self._is_remote else SETTLE_SECONDS  # An object appears whole.
        departed = [arrival for arrival in self._departed if now - arrival.changed_at >= seconds]
        present = [arrival for arrival in self._arriving.values() if now - arrival.changed_at >= seconds]
        others = []
        for item in classified([arrival.item for arrival in departed + present]):
            if item.kind != "other":
                self._hand_over(item)
                continue
            release(item, self._slots)
            if item.source not in self._counted:
                others.append(item)
        pass_over(self.source, [item.name for item in others])
        self._counted.update(item.source for item in others if item.source in self._arriving)
        self._departed = [arrival for arrival in self._departed if now - arrival.changed_at < seconds]
        for arrival in present:
            self._settled[arrival.item.source] = arrival.item.version
            del self._arriving[arrival.item.source]


def release(item: Item, slots: Semaphore) -> None:
    """Closes the item's file, if it was kept open."""
    if item.held:
        item.held.close()
        slots.release()


def _has_temporary_name(item: Item) -> bool:
    return item.kind_by_name == "other" or posixpath.basename(item.name).startswith(".")


def _identity(item: Item) -> int | str | None:
    return item.version.identity if item.version else None
