"""Installs threatscope-runtime in a new environment, and measures its size and a cold `scan` of one image."""

import statistics
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.models import image_files, package_model
from benchmarks.runtime_install import MOST_MB, build_wheel, create_environment, disk_usage_mb, installed_mb
from benchmarks.timing import time_command
from threatscope.datasets.dataset import Dataset

MOST_COLD_SECONDS = 0.7
ROUNDS = 9


def run():
    """Return the install's MB, and the median seconds of a scan in it and in the full install."""
    with redirect_stdout(sys.stderr):
        project = package_model("yolov8")
    test_split = Dataset.load(project.derived("xray", "split")).in_split("test")
    scan = ["scan", project.model("yolov8").bundle, image_files(project, "xray", test_split)[0]]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        environment = create_environment(scratch / "venv", build_wheel("runtime", scratch))
        size_mb = installed_mb(environment)
        whole_mb = disk_usage_mb(environment)
        subprocess.run(["sync"], check=True)  # Writing the new files out would slow the first scans.

        def time_scan(command, cache):
            return time_command(scratch, command, *scan, PYTHONPATH="", XDG_CACHE_HOME=str(scratch / cache))[0]

        runtime_command = environment / "bin" / "threatscope"
        first_seconds = [time_scan(runtime_command, f"empty-{number}") for number in range(ROUNDS)]
        turns = [(time_scan(runtime_command, "empty-0"), time_scan("threatscope", "empty-0")) for _ in range(ROUNDS)]
    runtime_seconds, full_seconds = map(statistics.median, zip(*turns, strict=True))
    return {
        "met": size_mb <= MOST_MB and runtime_seconds <= MOST_COLD_SECONDS,
        "size_mb": round(size_mb),
        "size_with_pip_mb": round(whole_mb),
        "cold_seconds": {
            "runtime": runtime_seconds,
            "runtime, no shape compiled yet": statistics.median(first_seconds),
            "full install": full_seconds,
        },
    }
