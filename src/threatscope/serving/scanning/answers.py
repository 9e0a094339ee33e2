"""Gives a scan's answers, for each image or for each unit. An answer is recorded before it is reported."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from threatscope.core.errors import ThreatscopeError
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

    An answer that the `log` cannot take is reported as `error`. Each unit's DICOS report goes to `report_folder`.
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

    def give_overdue(self, now: float, detector: Detector) -> None:
        """Answer for the units whose wait was over at `now`, which is a time of `time.monotonic`."""
        if self.gatherer:
            self._answer_units(self.gatherer.take_overdue(now), detector)

    def give_rest(self, detector: Detector) -> None:
        """Answer for all units that are still open, because no more files will come."""
        if self.gatherer:
            self._answer_units(self.gatherer.take_rest(), detector)

    def _answer_units(self, units: Iterable[DecidedUnit], detector: Detector) -> None:
        for result, views, started in units:
            try:
                if self._log:
                    self._log.append(unit_entry(result, [view.origin for view in views], detector))
            except LogError as error:
                result = replace(result, decision="error", error=withheld_message(error, result.decision))
            if self._report_folder:
                content = encode_threat_report(result, [view.identity for view in views], detector, started)
                try:
                    save_threat_report(self._report_folder, result.unit, content)
                except OSError as error:  # Whatever acts on the reports would otherwise wait for ever.
                    raise ThreatscopeError(
                        f"The report on {result.unit!r} cannot be written in {self._report_folder} ({error.strerror})."
                    ) from None
            self._report(result)
