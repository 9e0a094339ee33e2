"""Measures drift on files, without a server: do a source's newest images still look like the validation set?"""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from threatscope.core.errors import UsageError
from threatscope.runtime.detector import Detector
from threatscope.runtime.drift import WINDOW, Drift
from threatscope.serving.scanning.items import printable_path
from threatscope.serving.scanning.outputs import Outputs, Writers
from threatscope.serving.scanning.scanner import Scanner
from threatscope.serving.scanning.sources import list_items
from threatscope.serving.scanning.video_events import VideoResult

logger = logging.getLogger(__name__)


def measure_drift(detector: Detector, sources: Sequence[str]) -> dict[str, Any]:
    """Scan the newest images of each source, and return the report that `threatscope drift --json` prints.

    Each source is judged by itself, and its `reasons` count the images that were referred for each reason.
    Videos are passed over. A source that has nothing else raises `UsageError`.
    """
    drift = Drift(detector.bundle)
    scanner = Scanner(Writers(detector, Outputs()))
    reasons: dict[str, Counter[str]] = {}
    unreadable = []
    for source in dict.fromkeys(sources):
        items = list_items([source])
        unreadable += [item.shown for item in items if item.problem]
        images = sorted((item for item in items if item.kind == "image"), key=lambda item: item.modified)
        video_count = sum(item.kind == "video" for item in items)
        if video_count == len(items):
            raise UsageError(f"{source} holds no images, and drift is not judged on videos.")
        name = printable_path(source)
        reasons[name] = Counter()
        for view, _ in scanner.scan(images[-WINDOW:]):
            result = view.result
            if isinstance(result, VideoResult):
                video_count += 1
            elif result.error:
                unreadable.append(result.source)
            else:
                drift.add(name, result.statistics)
                reasons[name].update(result.reasons)
        if video_count:
            logger.info(f"{name}: passed over videos ({video_count:,}), on which drift is not judged.")
    report = drift.report()
    for name, source_report in report["sources"].items():
        source_report["reasons"] = dict(sorted(reasons.get(name, {}).items()))
    return {"model": detector.version, **report, "unreadable": unreadable}
