"""What the benchmarks share: timing of functions and commands, and the real and the generated data."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import cv2
import numpy as np

from threatscope.pipeline.dvc import stage_environment


def time_in_turns(tasks: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return each task's median seconds over `rounds`. The tasks take turns, so a busy moment slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in tasks}
    for _ in range(rounds):
        for name, task in tasks.items():
            started = time.perf_counter()
            task()
            times[name].append(time.perf_counter() - started)
    return {name: round(statistics.median(seconds), 5) for name, seconds in times.items()}


def time_command(
    folder: Path, *command: object, allowed_statuses: Collection[int] = (0,), **environment: str
) -> tuple[float, float]:
    """Run a command in `folder`, and return its seconds and its peak memory in GB. Exit if it fails."""
    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), cwd=folder, env=stage_environment() | environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in allowed_statuses:
        sys.exit(f"{command} failed.")
    return round(time.perf_counter() - started, 2), round(usage.ru_maxrss / 2**20, 2)


def real_data() -> Path:
    """Return the folder of the real datasets, which THREATSCOPE_REAL_DATA names."""
    if not (folder := os.environ.get("THREATSCOPE_REAL_DATA")):
        sys.exit("Set THREATSCOPE_REAL_DATA to the folder that holds xray/, body/ and photos/.")
    return Path(folder).absolute()


def write_generated_set(folder: Path, count: int) -> Path:
    """Write a YOLO dataset of distinct 160 px pictures of about 10 kB, which are quicker to make than the sample's."""
    rng = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    (folder / "data.yaml").write_text("names: [gun, knife]\n")
    for number in range(count):
        picture = cv2.resize(rng.integers(0, 256, (20, 20, 3), np.uint8), (160, 160), interpolation=cv2.INTER_CUBIC)
        cv2.imwrite(str(folder / "images" / f"{number:06}.jpg"), picture, [cv2.IMWRITE_JPEG_QUALITY, 85])
        rows = [f"{rng.integers(2)} {x:.4f} {y:.4f} 0.2 0.2\n" for x, y in rng.uniform(0.2, 0.8, (number % 3, 2))]
        (folder / "labels" / f"{number:06}.txt").write_text("".join(rows))
    return folder
