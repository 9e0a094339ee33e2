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
from threatscope.core.units import UnitReason, UnitResult, ViewCount, ViewMarks, count_different_views, decide_unit
from threatscope.io.dicos.identity import Identity
from threatscope.io.file_names import suffix
from threatscope.io.images import SUFFIXES
from threatscope.runtime.view_marks import marks_of_file
from threatscope.serving.decision_log.entries import Origin
from threatscope.serving.scanning.sources import SETTLE_SECONDS
from threatscope.serving.threat_reports import unit_name

# In place of a pattern, these let each file's header name its unit: one pass of a bag, or all images with its id.
DICOS = "dicos"
DICOS_BAG = "dicos-bag"
WAIT_SECONDS = 5.0
# A whole unit waits this long for the files that a watch has seen, and that may be further views of it.
SETTLING_SECONDS = 1.5 * SETTLE_SECONDS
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

    @property
    def is_dicos(self) -> bool:
        """Whether the files' headers name the units."""
        return self._pattern is None

    def of_path(self, path: str) -> str | None:
        """Return the unit that a path below the source names, or None."""
        match = self._search(path)
        return (match[1] or None) if match else None

    def of_view(self, view: View) -> str | None:
        """Return the name of a view's unit, or None if it has none."""
        if self._pattern:
            return self.of_path(view.name)
        return (unit_name(view.identity) or None) if view.identity else None

    def marks(self, view: View) -> ViewMarks:
        """Return what tells a view from the others of its unit. A group that is named `view` gives its position."""
        match = self._search(view.name)
        source = view.result.source
        return marks_of_file(view.origin.sha256, view.identity)._replace(
            file=source[: -len(suffix(source))] if suffix(source) in SUFFIXES else source,
            position=match.groupdict().get("view") if match else None,
        )

    def _search(self, path: str) -> re.Match[str] | None:
        """Search a path below the source. A pattern without `/` sees only the file's name."""
        if self._pattern is None:
            return None
        return self._pattern.search(path if "/" in self._pattern.pattern else posixpath.basename(path))


@dataclass(frozen=True)
class UnitOptions:
    """How a scan forms units."""

    names: UnitNames
    views: int | None = None  # How many views a unit has. By default the bundle says.
    wait_seconds: float = WAIT_SECONDS  # How long a watch waits for a unit's next view.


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

    A scan that knows all its `paths` decides a unit at its last file. A watch, which has none, decides it after a wait,
    which is short once the most views that are expected have come. Times are seconds on a monotonic clock.
    """

    def __init__(self, options: UnitOptions, expected: ViewCount | None, paths: Iterable[str] | None = None) -> None:
        self.expected = expected
        self._options = options
        self._files_left = None if paths is None else Counter(map(options.names.of_path, paths))
        self._open: dict[_Key, _OpenUnit] = {}
        self._decided: OrderedDict[_Key, _OpenUnit] = OrderedDict()  # Oldest first.

    def add(self, view: View, now: float) -> list[DecidedUnit]:
        """Take a view, and return its unit if `paths` has no other for it. A view of no unit is referred alone."""
        name = self._options.names.of_view(view)
        if name is None:
            result = decide_unit(view.result.source, [view.result], [ViewMarks()], None, ["no-unit"])
            return [DecidedUnit(result, [view], datetime.now(UTC))]
        key = _Key(name, view.identity.scan if view.identity and self._options.names.separates_scans else "")
        unit = self._open.setdefault(key, _OpenUnit())
        # An earlier version of the same file stays, because it may have shown a threat.
        unit.views.append(view)
        unit.last_view_at = now
        is_last = self._files_left is not None and self._files_left[name] == len(unit.views)
        return [self._decide(key)] if is_last else []

    def take_overdue(self, now: float, is_idle: bool = False) -> list[DecidedUnit]:
        """Return the units that have waited long enough. Every file that was ready at `now` must have been added.

        If the watch `is_idle`, it knows of no other file, and so a whole unit need not wait.
        """
        overdue = []
        for key, unit in list(self._open.items()):
            is_whole = self.expected and count_different_views(self._marks(unit)) >= self.expected.most
            waited = now - unit.last_view_at
            if waited >= self._options.wait_seconds or (is_whole and (is_idle or waited >= SETTLING_SECONDS)):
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
            sources = {view.result.source for view in unit.views}
            earlier = self._decided.pop(key, _OpenUnit()).views
            # Only if the very same files have been replaced has the name been given to a new scan.
            if earlier and sources != {view.result.source for view in earlier}:
                unit.views[:0] = [view for view in earlier if view.result.source not in sources]
                doubts = [*doubts, "late-view"]
            self._decided[key] = unit
        images = [view.result for view in unit.views]
        result = decide_unit(key.name, images, self._marks(unit), self.expected, doubts)
        return DecidedUnit(result, unit.views, unit.started)

    def _marks(self, unit: _OpenUnit) -> list[ViewMarks]:
        return [self._options.names.marks(view) for view in unit.views]
