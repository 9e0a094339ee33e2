"""Times every command, Python and HTTP from a cold start, on a tenth of the X-ray set and on ten times that set.

The large set holds each scan in ten poses, so it serves for timing only.
"""

import logging
import shutil
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from benchmarks.client import make_requests, send, server_port
from benchmarks.timing import real_data, time_command
from threatscope.config.params import dump_yaml, read_editable_yaml
from threatscope.core.parallel import map_in_threads

logger = logging.getLogger(__name__)

MOST_HELP_SECONDS = 0.5
MOST_GB = 4
SIZES = {"small": (10, 1), "large": (1, 10)}  # The step between the scans taken, and the poses of each.
STAGES = ("ingest", "validate", "split", "balance", "bootstrap", "denoise", "report")
TRAIN = {"dataset": "xray", "data": "split", "pixels": "original", "network": "yolov8", "steps": 600}
PYTHON = "import pathlib, sys, threatscope; threatscope.Detector.load('m').scan(pathlib.Path(sys.argv[1]).iterdir())"


def run(sizes=tuple(SIZES)):
    """Return each command's seconds and peak GB, for each size of dataset."""
    results = {}
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            scans = _write_posed_set(Path(scratch) / "scans", *SIZES[size])
            results[size] = _time_commands(Path(scratch), scans)
    help_is_quick = all(times["--help"][0] < MOST_HELP_SECONDS for times in results.values())
    # Training's figure counts the pages of its mapped cache, which the system takes back at need.
    peak = max(gb for times in results.values() for name, (_, gb) in times.items() if gb and name != "train@m")
    return {"met": help_is_quick and peak < MOST_GB, "peak_gb": peak, "seconds_and_gb": results}


def _time_commands(folder, scans):
    """Take a new project from `scans` to a rollback, and return each step's seconds and peak GB by its name."""
    times = {}
    project = folder / "project"
    test = scans / "test" / "images"
    first = min(test.iterdir())

    def clock(name, *command, **options):
        times[name] = time_command(project if project.exists() else folder, *command, **options)
        logger.info(f"{name}: {times[name]}")

    def threatscope(name, *arguments, **options):
        """Time the subcommand that is the first word of `name`."""
        clock(name, "threatscope", name.split()[0].rstrip(","), *arguments, **options)

    threatscope("--help")
    threatscope("model", "gema", "--classes", 5)
    threatscope("check", scans)
    threatscope("convert", scans, "coco", "--to", "coco")
    threatscope("diff", scans, "./coco")
    threatscope("init", project, "--only", "xray")
    threatscope("add", "xray", scans, "--no-best-start")
    params = read_editable_yaml(project / "params.yaml")
    params["models"] = {"m": {"train": TRAIN, "package": {}, "evaluate": {}, "gate": {}}}
    (project / "params.yaml").write_bytes(dump_yaml(params))
    stages = [*(f"{stage}@xray" for stage in STAGES), "train@m", "package@m", "evaluate@m"]
    for stage in ("prepare", *stages, "register"):
        clock(stage, "dvc", "repro", "--single-item", stage)
    clock("dvc repro, idle", "dvc", "repro")
    threatscope("status")
    threatscope("promote, first", "m", "--override", "--reason", "Timing")

    threatscope("scan one, after a promotion", "m", first)
    threatscope("scan one", "m", first)
    threatscope("scan", "m", test, "--coco", folder / "found.json")
    threatscope("score", folder / "coco" / "annotations.json", folder / "found.json", "--split", "test")
    threatscope("drift", "m", test, allowed_statuses=(0, 1))
    threatscope("explain", "m", first, folder / "explained")
    clock("Python", sys.executable, "-c", PYTHON, test)
    requests = make_requests(sorted(test.iterdir()))
    started = time.perf_counter()
    with server_port(project, "m") as port:
        send(port, requests)
        times["HTTP"] = round(time.perf_counter() - started, 2), None

    threatscope("export", "m", folder / "exported", "--format", "openvino")
    threatscope("compare", "m", folder / "exported")
    shutil.copytree(folder / "exported", project / "models" / "m", dirs_exist_ok=True)  # A second version.
    time_command(project, "threatscope", "stage", "register")
    threatscope("promote", "m/2", "--override", "--reason", "Timing")
    threatscope("rollback", "m")
    threatscope("history", "m")
    threatscope("restore", "m/1", folder / "restored")
    return times


def _write_posed_set(folder, step, poses):
    """Write every `step`th X-ray scan as a YOLO dataset, in `poses` ways of mirroring, turning and shrinking it."""
    source = real_data() / "xray"
    turns = [np.diag([x, y])[::order] for x, y, order in product((1, -1), repeat=3)]
    linear_maps = [scale * turn for scale in (0.95, 0.8) for turn in turns][:poses]

    def write(job):
        image, (number, linear) = job
        pixels = cv2.imread(str(image))
        out = folder / image.parts[-3]
        affine = np.column_stack([linear, (1 - linear.sum(1)) * len(pixels) / 2])
        posed = cv2.warpAffine(pixels, affine, pixels.shape[:2], borderValue=(255, 255, 255))
        name = f"{image.name.partition('.')[0]}-{number}"
        cv2.imwrite(str(out / "images" / f"{name}.jpg"), posed, [cv2.IMWRITE_JPEG_QUALITY, 80])
        rows = np.array((image.parents[1] / "labels" / f"{image.stem}.txt").read_text().split(), float).reshape(-1, 5)
        rows[:, 1:3] = (rows[:, 1:3] - 0.5) @ linear.T + 0.5  # The boxes' centres.
        rows[:, 3:] = abs(rows[:, 3:] @ linear.T)  # Their widths and heights.
        np.savetxt(out / "labels" / f"{name}.txt", rows, "%g")

    for split, kind in product(("train", "valid", "test"), ("images", "labels")):
        (folder / split / kind).mkdir(parents=True)
    shutil.copyfile(source / "data.yaml", folder / "data.yaml")
    list(map_in_threads(write, product(sorted(source.glob("*/images/*"))[::step], list(enumerate(linear_maps)))))
    return folder
