"""Times `dvc repro` on the sample, at first and with nothing to do, and checks the models' scores."""

import tempfile
from pathlib import Path

from benchmarks.timing import time_command
from threatscope.core.files import read_json
from threatscope.pipeline.project.create import create

MOST_SECONDS = 600
MOST_IDLE_SECONDS = 15
LEAST_MAP50 = 0.6


def run():
    """Return the seconds of both runs, and each model's test mAP50."""
    with tempfile.TemporaryDirectory() as scratch:
        project = create(Path(scratch))
        first, _ = time_command(project.root, "dvc", "repro")
        again, _ = time_command(project.root, "dvc", "repro")
        scores = {
            name: read_json(project.model(name).report / "metrics.json")["map50"] for name in ("gema", "fer", "eod")
        }
    met = first <= MOST_SECONDS and again <= MOST_IDLE_SECONDS and min(scores.values()) >= LEAST_MAP50
    return {"met": met, "seconds": first, "idle_seconds": again, "map50_on_synthetic_images": scores}
