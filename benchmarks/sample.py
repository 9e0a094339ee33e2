"""`dvc repro` on the sample: the first run, a run with nothing to do, and the scores."""

import tempfile
from pathlib import Path

from benchmarks.timing import timed
from threatscope.core.files import read_json
from threatscope.pipeline.project.create import create

MOST_SECONDS, MOST_IDLE_SECONDS, LEAST_MAP50 = 600, 15, 0.6


def run():
    with tempfile.TemporaryDirectory() as scratch:
        project = create(Path(scratch))
        first, again = (timed(project.root, "dvc", "repro")[0] for _ in range(2))
        scores = {
            name: read_json(project.model(name).report / "metrics.json")["map50"] for name in ("gema", "fer", "eod")
        }
    met = first <= MOST_SECONDS and again <= MOST_IDLE_SECONDS and min(scores.values()) >= LEAST_MAP50
    return {"met": met, "seconds": first, "idle_seconds": again, "map50_on_synthetic_images": scores}
