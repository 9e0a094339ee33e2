"""Gives a scan's answers, for each image or for each unit. An answer is recorded before it is reported."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from threatscope.core.results import Result
from threatscope.core.units import UnitResult
from threatscope.runtime.detector import Detector
from threatscope.serving.decision_log.entries import image_entry, unit_entry, withheld_message
from threatscope.serving.decision_log.writer import DecisionLog, LogError
from threatscope.serving.scanning.outputs import Writers
from threatscope.serving.scanning.units import DecidedUnit, UnitGatherer, View
from threatscope.serving.threat_reports import encode_threat_report, save_threat_report

Report = Callable[[Result | UnitResult], None]


class Answers:
    """Calls `report` with each image's result or, with a `gatherer`, with each unit's.

    Each unit's DICOS report goes to `report_folder`. An answer that it or the `log` cannot take becomes `error`.
    """

    def __init__(
        self, report: Report, log: DecisionLog | None, gatherer: UnitGatherer | None, report_folder: Path | None
    ) -> None:
        self.gatherer = gatherer
        self._report = report
        self._log = log
        self._report_folder = report_folder

    @property
    def needs_hashes(self) -> bool:
        """Whether each view must come with its file's hash."""
        return bool(self._log or self.gatherer)

    def add(self, view: View, content: bytes, writers: Writers) -> None:
        """Enter a scanned file in the tables of `writers`, and give any answer that it completes."""
        if self.gatherer:
            writers.record(view.name, content, view.result)
            self._answer_units(self.gatherer.add(view, time.monotonic()), writers.detector)
            return
        result = view.result
        try:
            if self._log:
                self._log.append(image_entry(result, view.origin))
        except LogError as error:
            result = Result(result.source, "error", [], withheld_message(error, result.decision))
        writers.record(view.name, content, result)
        self._report(result)

    def give_overdue(self, now: float, is_idle: bool, detector: Detector) -> None:
        """Answer for the units that `UnitGatherer.take_overdue` gives. `now` is a time of `time.monotonic`."""
        if self.gatherer:
            self._answer_units(self.gatherer.take_overdue(now, is_idle), detector)

    def give_rest(self, detector: Detector) -> None:
        """Answer for all units that are still open, because no more files will come."""
        if self.gatherer:
            self._answer_units(self.gatherer.take_rest(), detector)

    def _answer_units(self, units: Iterable[DecidedUnit], detector: Detector) -> None:
        for unit in units:
            result = self._logged(unit.result, unit.views, detector)
            if self._report_folder:
                content = encode_threat_report(result, [view.identity for view in unit.views], detector, unit.started)
                try:
                    save_threat_report(self._report_folder, result.unit, content)
                except OSError as error:  # A second entry corrects the first.
                    problem = f"its report cannot be written in {self._report_folder} ({error.strerror})"
                    result = self._logged(_withheld(result, problem), unit.views, detector)
            self._report(result)

    def _logged(self, result: UnitResult, views: list[View], detector: Detector) -> UnitResult:
        """Log a unit's result, and return it. If that fails, return an `error` in its place."""
        try:
            if self._log:
                self._log.append(unit_entry(result, [view.origin for view in views], detector))
        except LogError as error:
            return _withheld(result, error)
        return result


def _withheld(result: UnitResult, problem: object) -> UnitResult:
    return replace(result, decision="error", error=result.error or withheld_message(problem, result.decision))
