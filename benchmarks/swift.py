"""Races `swift` in our runtime against YOLOv8n in Ultralytics' fastest route, at equal accuracy.

Both networks are trained from scratch with `tuned`, and `swift` for three times as long. All of `scan`'s checks are on.
"""

import sys
import warnings
from contextlib import redirect_stdout
from typing import NamedTuple

from benchmarks.models import package_model
from benchmarks.scan_race import race
from threatscope.core.environment import cores

REFERENCE_MINUTES = 20.0
SWIFT_BUDGET = 3  # Times the reference's.
MOST_LOSS = 0.01  # Of mAP50 and of Pd, against the reference.


class Row(NamedTuple):
    settings: dict  # Of `train`, for both networks.
    target: float  # Times as fast as the reference.


ROWS = {
    "xray": Row({"dataset": "xray"}, 5),
    "full-size": Row({"dataset": "xray-full-size", "image_size": 416}, 3),
    "body": Row({"dataset": "body"}, 4),
    "photos": Row({"dataset": "photos", "image_size": 320}, 2.5),
}


def run(sets=tuple(ROWS), minutes=REFERENCE_MINUTES):
    """Return each set's race. `ratio` is that of the first set. `minutes` is the reference's training."""
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        rows = {name: compare(name, minutes) for name in sets}
    first = rows[sets[0]]
    met = minutes >= REFERENCE_MINUTES and all(row["met"] for row in rows.values())
    return {
        "ratio": first["ratio"],
        "target": first["target"],
        "met": met,
        "minutes": minutes,
        "cores": cores(),
        "sets": rows,
    }


def compare(name, minutes):
    """Return the race on one set, for which both networks are trained unless they have been before."""
    project, reference = _package(name, "yolov8", minutes)
    project, swift = _package(name, "swift", SWIFT_BUDGET * minutes)
    row = race(project, ROWS[name].settings["dataset"], swift, reference)
    # The reference was trained on our shortcuts, which Ultralytics does not take. So its better score counts.
    to_meet = {key: max(row["ultralytics"][key], row["their_weights_in_ours"][key]) for key in ("map50", "pd")}
    is_as_accurate = all(row["ours"][key] >= score - MOST_LOSS for key, score in to_meet.items())
    return {"target": ROWS[name].target, "met": row["ratio"] >= ROWS[name].target and is_as_accurate, **row}


def _package(name, network, minutes):
    """Return the project, and the name in it of this network's packaged model for the row `name`."""
    model = f"{network}-{name}-{round(60 * minutes)}s"
    return package_model(model, ROWS[name].settings | {"network": network, "minutes": minutes}), model
