"""Times the data loader against Ultralytics', on one core, from full-size scans at 640 px, with its augmentation."""

import sys
import tempfile
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

import cv2
import torch
from ultralytics.cfg import get_cfg
from ultralytics.data import build_yolo_dataset

from benchmarks.models import make_job
from benchmarks.stock import write_yolo
from benchmarks.timing import time_in_turns
from threatscope.config.training import Train
from threatscope.training.augmentation.training_image import RunState
from threatscope.training.batches import Batches
from threatscope.training.cache import ImageCache

TARGET = 2  # Times as fast as Ultralytics.
BATCH = 16
STEPS = 8  # Batches in a round.
ROUNDS = 5


def run():
    """Return the images a second of both loaders, and our ratio to the faster of Ultralytics' two routes."""
    settings = Train(dataset="xray-full-size", data="split", pixels="original", network="yolov8", recipe="paper")
    job = make_job(settings)
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        images = write_yolo(Path(scratch), job).parent / "images"
        names = {"names": dict(enumerate(job.dataset.info.classes)), "channels": 3}
        tasks = {
            route: _peer(build_yolo_dataset(get_cfg(overrides={"cache": cache}), str(images), BATCH, names))
            for route, cache in (("ultralytics", False), ("ultralytics, RAM cache", "ram"))
        }
        cache = ImageCache(Path(scratch) / "cache", job.shards, job.shards.hashes(), job.plan.image_size)
        batches = iter(Batches(job, cache).load(map(RunState, count())))
        seconds = time_in_turns(tasks | {"ours": lambda: [next(batches) for _ in range(STEPS)]}, ROUNDS)
    ratio = round(min(seconds[route] for route in tasks) / seconds["ours"], 2)
    speeds = {route: round(BATCH * STEPS / taken) for route, taken in seconds.items()}
    return {"ratio": ratio, "target": TARGET, "met": ratio >= TARGET, "images_a_second": speeds}


def _peer(dataset):
    """Return a task that makes the next STEPS batches from one of Ultralytics' datasets."""
    numbers = count()
    return lambda: [
        dataset.collate_fn([dataset[next(numbers) % len(dataset)] for _ in range(BATCH)]) for _ in range(STEPS)
    ]
