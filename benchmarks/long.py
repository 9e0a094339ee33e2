"""One side of a long race on X-ray scans. Each side is a command, so that the two can share a machine."""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.train import Race
from threatscope.core.environment import cores

TARGET_MAP50 = 0.75


def run(side, minutes=90.0):
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        result = getattr(Race("xray", 0, Path(scratch)), side)(minutes)
    return {"met": side == "stock" or result["map50"] >= TARGET_MAP50, "cores": cores(), **result}
