"""Runs a scan: gives each image and video to the detector, and its result to the outputs and the caller."""

import logging
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from threatscope.core.errors import UsageError
from threatscope.core.files import defer_ctrl_c
from threatscope.runtime.detector import Detector
from threatscope.serving.decision_log.writer import DecisionLog
from threatscope.serving.model_reloading import ModelReloader
from threatscope.serving.scanning.answers import Answers, Report
from threatscope.serving.scanning.items import Item
from threatscope.serving.scanning.outputs import Outputs, Writers
from threatscope.serving.scanning.scanner import Scanner
from threatscope.serving.scanning.sources import list_items
from threatscope.serving.scanning.units import UnitGatherer, UnitOptions
from threatscope.serving.scanning.watching import Watch

logger = logging.getLogger(__name__)

POLL_SECONDS = 5.0  # How often a watch looks for a new version of its model.


def scan_sources(
    model: str, sources: Sequence[str], outputs: Outputs, report: Report, units: UnitOptions | None = None
) -> None:
    """Scan all images and videos in `sources`, write `outputs`, and call `report` with each result, in order.

    `model` is what `Detector.load` takes. With `units`, the results are those of units. Only the main thread may call
    this.
    """
    outputs.check_paths(sources)
    items = list_items(sources)
    detector = Detector.load(model)
    with ExitStack() as stack:
        answers = _open_answers(stack, detector, outputs, report, units, items)
        writers = stack.enter_context(Writers(detector, outputs))
        _scan(items, writers, answers)
        answers.give_rest(detector)


def watch_sources(
    model: str, sources: Sequence[str], outputs: Outputs, report: Report, units: UnitOptions | None = None
) -> None:
    """As `scan_sources`, but go on with the files that arrive, and with new versions of the model, until Ctrl-C.

    Each file that was seen and not scanned by then is reported as an error.
    """
    outputs.check_paths(sources)
    with ExitStack() as stack:
        watch = stack.enter_context(Watch(sources))  # Files do not wait for the model to load.
        served = ModelReloader(model)
        answers = _open_answers(stack, served.current.detector, outputs, report, units)
        open_writers = stack.enter_context(ExitStack())
        writers = open_writers.enter_context(Writers(served.current.detector, outputs))
        stack.enter_context(served.kept_current(POLL_SECONDS))
        try:
            while True:
                if (detector := served.current.detector) is not writers.detector:
                    with defer_ctrl_c():  # The tables name their model, so they are opened again, as on a restart.
                        open_writers.close()
                        writers = open_writers.enter_context(Writers(detector, outputs))
                        if units and answers.gatherer:
                            answers.gatherer.expected = (
                                detector.expected_views(units.views) or answers.gatherer.expected
                            )
                # A unit's wait must not run out while its next view stands in the queue.
                now = time.monotonic()
                _scan(watch.next_batch(), writers, answers, watch)
                with defer_ctrl_c():
                    answers.give_overdue(now, watch.is_idle(), detector)
        except KeyboardInterrupt:
            _scan(watch.stop(), writers, answers)
        finally:
            answers.give_rest(writers.detector)


def _open_answers(
    stack: ExitStack,
    detector: Detector,
    outputs: Outputs,
    report: Report,
    units: UnitOptions | None,
    items: Sequence[Item] | None = None,
) -> Answers:
    """Return the answers of a scan of `items`, or of a watch if there are none. `stack` closes their log."""
    if detector.manifest.synthetic:
        logger.warning(f"{detector.version} was trained on synthetic images. Its decisions on real ones mean nothing.")
    gatherer = None
    if units:
        if (outputs.tdr or units.names.is_dicos) and not (units.views or detector.manifest.views):
            raise UsageError(
                f"{detector.version} does not say how many views a bag has, so a part of a bag could pass for all of "
                "it. Give the number of files for each bag with --views."
            )
        paths = None if items is None else [item.name for item in items]
        gatherer = UnitGatherer(units, detector.expected_views(units.views), paths)
    if outputs.tdr:
        outputs.tdr.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=outputs.tdr).close()  # A folder that cannot be written is refused now.
    log = stack.enter_context(DecisionLog(outputs.log)) if outputs.log else None
    return Answers(report, log, gatherer, outputs.tdr)


def _scan(items: Iterable[Item], writers: Writers, answers: Answers, watch: Watch | None = None) -> None:
    """Scan the items and answer for each. If they are the oldest in a `watch`, take them out of its queue."""
    scanner = Scanner(writers, with_hashes=answers.needs_hashes, with_identities=answers.gatherer is not None)
    for view, content in scanner.scan(items):
        with defer_ctrl_c():
            answers.add(view, content, writers)
            if watch:
                watch.finish_oldest()
