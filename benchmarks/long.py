"""Runs one side of a long training race on X-ray scans. Each side is a command, so the two can share a machine."""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.train import Race
from threatscope.core.environment import cores

TARGET_MAP50 = 0.75


def run(side, minutes=90.0):
    """Train `side`, which is `ours` or `stock`, for `minutes`, and return its scores on the test split."""
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        race = Race("xray", 0, Path(scratch))
        result = race.train_stock(minutes) if side == "stock" else race.train_ours(minutes)
    return {"met": side == "stock" or result["map50"] >= TARGET_MAP50, "cores": cores(), **result}
