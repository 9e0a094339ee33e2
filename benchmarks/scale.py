"""The data stages on 5,000 and 50,000 generated images: time should grow linearly, and memory stay under 2 GB."""

import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from benchmarks.timing import generated, timed
from threatscope.project.create import copy_template

MOST_GROWTH, MOST_GB = 12, 2
STAGES = ("ingest", "validate", "split", "balance", "bootstrap", "denoise", "report")


def run():
    sizes = {count: _stages(count) for count in (5_000, 50_000)}
    small, large = sizes.values()
    growth = {stage: round(large[stage]["seconds"] / small[stage]["seconds"], 1) for stage in STAGES}
    peak = max(stage["gb"] for stage in large.values())
    return {
        "met": max(growth.values()) <= MOST_GROWTH and peak < MOST_GB,
        "growth": growth,
        "peak_gb": peak,
        "sizes": sizes,
    }


def _stages(count):
    with tempfile.TemporaryDirectory() as scratch:
        project = copy_template(Path(scratch))
        steps = {"balance": {"enabled": True}, "bootstrap": {"alpha": 4}, "denoise": {"wiener": 5}}
        YAML().dump(
            {"datasets": {"set": {"ingest": {}, "validate": {}, "split": {}} | steps}, "models": {}, "tracking": {}},
            project.params,
        )
        generated(project.raw("set"), count)
        return {
            stage: dict(zip(("seconds", "gb"), timed(project.root, "threatscope", "stage", stage, "set"), strict=True))
            for stage in STAGES
        }
