"""Races our default scan against Ultralytics' fastest, with the same weights on both sides."""

import sys
import warnings
from contextlib import redirect_stdout

from benchmarks.models import MODELS, package_model
from benchmarks.scan_race import race

TARGETS = {"yolov8": 2, "gema": 2, "fer": 1.3, "eod": 1.3, "full-size": 1.3}  # Times as fast as Ultralytics.
MOST_LOSS = 0.005  # Of mAP50, against Ultralytics.


def run(everything=False, seeds=(0,)):
    """Return the figures of YOLOv8n, or of every model, for each seed of training. `ratio` is YOLOv8n's lowest."""
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        rows = {name: [compare(name, seed) for seed in seeds] for name in (MODELS if everything else ["yolov8"])}
    return {
        "ratio": min(row["ratio"] for row in rows["yolov8"]),
        "target": TARGETS["yolov8"],
        "met": all(row["met"] for by_seed in rows.values() for row in by_seed),
        "models": rows,
    }


def compare(name, seed):
    """Return the race of the model `name`, trained with `seed`."""
    ending = f"-seed{seed}" if seed else ""
    project = package_model(name + ending, MODELS[name] | {"seed": seed})
    row = race(project, MODELS[name]["dataset"], name + ending, name + ending)
    is_as_accurate = row["ours"]["map50"] >= row["ultralytics"]["map50"] - MOST_LOSS
    return {"seed": seed, "target": TARGETS[name], "met": row["ratio"] >= TARGETS[name] and is_as_accurate, **row}
