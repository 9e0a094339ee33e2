"""Gathers a scan's images into units, such as bags, and says when each unit can be decided."""

import posixpath
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from threatscope.core.errors import UsageError
from threatscope.core.results import Result
from threatscope.core.units import UnitReason, UnitResult, ViewCount, decide_unit
from threatscope.io.dicos.identity import Identity
from threatscope.serving.decision_log.entries import Origin
from threatscope.serving.threat_reports import unit_name

# In place of a pattern, these let each file's header name its unit: one pass of a bag, or all images with its id.
DICOS = "dicos"
DICOS_BAG = "dicos-bag"
REMEMBERED_SECONDS = 600.0  # For this long, a view that comes late is still joined to its unit.


class View(NamedTuple):
    """One scanned file."""

    name: str  # Its path below the source.
    result: Result
    origin: Origin
    identity: Identity | None = None  # What it says of itself, if it is DICOS.


class UnitNames:
    """Names a file's unit, by the first group of a regular expression or, for `dicos`, by the file's header."""

    def __init__(self, pattern: str) -> None:
        self.separates_scans = pattern.lower() == DICOS
        try:
            self._pattern = None if pattern.lower() in (DICOS, DICOS_BAG) else re.compile(pattern)
        except re.error as error:
            raise UsageError(f"--unit {pattern!r} is no regular expression: {error}.") from None
        if self._pattern and not self._pattern.groups:
            raise UsageError(f"--unit {pattern!r} needs a group that names the unit, as in '(.+)_(top|side)'.")

    def of_path(self, path: str) -> str | None:
        """Return the unit that a path below the source names, or None. A pattern without `/` sees the file's name."""
        if self._pattern is None:
            return None
        match = self._pattern.search(path if "/" in self._pattern.pattern else posixpath.basename(path))
        return (match[1] or None) if match else None

    def of_view(self, view: View) -> str | None:
        """Return the name of a view's unit, or None if it has none."""
        if self._pattern:
            return self.of_path(view.name)
        return (unit_name(view.identity) or None) if view.identity else None


@dataclass(frozen=True)
class UnitOptions:
    """How a scan forms units."""

    names: UnitNames
    views: int | None = None  # How many views a unit has. By default the bundle says.
    wait_seconds: float = 5.0  # How long a watch waits for a unit's next view.


class DecidedUnit(NamedTuple):
    """A unit's result, with its views in the same order as its images."""

    result: UnitResult
    views: list[View]
    started: datetime  # When its first view was scanned.


class _Key(NamedTuple):
    """What the views of one unit share. A tray's id is used again, so DICOS views must share their scan too."""

    name: str
    scan: str = ""


@dataclass
class _OpenUnit:
    """The views of a unit so far. `last_view_at` is on the clock of the gatherer's caller."""

    views: list[View] = field(default_factory=list)
    last_view_at: float = 0.0
    started: datetime = field(default_factory=lambda: datetime.now(UTC))


class UnitGatherer:
    """Takes views one by one, and gives each unit back once it is decided.

    A scan that knows all its `paths` decides a unit at its last file. A watch, which has none, decides it when the most
    views that are expected have come, or else after a wait. Times are in seconds, on a clock that never goes back.
    """

    def __init__(self, options: UnitOptions, expected: ViewCount | None, paths: Iterable[str] | None = None) -> None:
        self.expected = expected
        self._options = options
        self._files_left = None if paths is None else Counter(map(options.names.of_path, paths))
        # Both are in the order of their units' last views.
        self._open: OrderedDict[_Key, _OpenUnit] = OrderedDict()
        self._decided: OrderedDict[_Key, _OpenUnit] = OrderedDict()

    def add(self, view: View, now: float) -> list[DecidedUnit]:
        """Take a view, and return its unit if that is now whole. A view that has no unit is referred by itself."""
        name = self._options.names.of_view(view)
        if name is None:
            result = decide_unit(view.result.source, [view.result], 1, None, ["no-unit"])
            return [DecidedUnit(result, [view], datetime.now(UTC))]
        # Unless the number of views is known, one view with a scan of its own would pass for a whole bag.
        by_scan = self._options.names.separates_scans and self.expected is not None
        key = _Key(name, view.identity.scan if view.identity and by_scan else "")
        unit = self._open.setdefault(key, _OpenUnit())
        self._open.move_to_end(key)
        # An earlier version of the same file stays, because it may have shown a threat.
        unit.views.append(view)
        unit.last_view_at = now
        if self._files_left is None:
            is_whole = self.expected is not None and _count_views(unit.views) >= self.expected.most
        else:
            is_whole = self._files_left[name] == len(unit.views)
        return [self._decide(key)] if is_whole else []

    def take_overdue(self, now: float) -> list[DecidedUnit]:
        """Return the units that have waited long enough. Every file that was ready at `now` must have been added."""
        overdue = []
        for key in list(self._open):
            if now - self._open[key].last_view_at < self._options.wait_seconds:
                break
            overdue.append(self._decide(key))
        while self._decided and now - next(iter(self._decided.values())).last_view_at > REMEMBERED_SECONDS:
            self._decided.popitem(last=False)
        return overdue

    def take_rest(self) -> list[DecidedUnit]:
        """Return all units that are still open. In a watch, their wait is cut short, so none is `clear`."""
        doubts: list[UnitReason] = ["missing-view"] if self._files_left is None else []
        return [self._decide(key, doubts) for key in list(self._open)]

    def _decide(self, key: _Key, doubts: Sequence[UnitReason] = ()) -> DecidedUnit:
        unit = self._open.pop(key)
        if self._files_left is None:
            # If all its files have been replaced, the name has been given to a new scan.
            sources = {view.result.source for view in unit.views}
            earlier = self._decided.pop(key, _OpenUnit()).views
            if kept := [view for view in earlier if view.result.source not in sources]:
                unit.views[:0] = kept
                doubts = [*doubts, "late-view"]
            self._decided[key] = unit
        images = [view.result for view in unit.views]
        result = decide_unit(key.name, images, _count_views(unit.views), self.expected, doubts)
        return DecidedUnit(result, unit.views, unit.started)


def _count_views(views: Sequence[View]) -> int:
    """Count different views. Two versions of one file are one view, and so are two files with the same bytes."""
    last_by_source = {view.result.source: view.origin.sha256 for view in views}
    return len({sha256 or source for source, sha256 in last_by_source.items()})
