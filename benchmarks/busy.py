"""Times training steps on a quiet machine, and beside a busy process on each core. It needs no real data.

Each row trains YOLOv8n with `tuned` on generated X-ray scans. `steps` and `minutes` are threatscope's defaults under
those budgets. `spinning` is OpenMP left alone, and `one thread` never waits.
"""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from threatscope.config.training import Train
from threatscope.core.environment import cores
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.pipeline.project.create import create
from threatscope.pipeline.stages.dispatch import run_stage
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job
from threatscope.training.trainer import Trainer

logger = logging.getLogger(__name__)

MAX_QUIET_COST = 1.05  # On a quiet machine: the time of our step, over that of a spinning one.
MIN_BUSY_GAIN = 3  # On a busy machine: the time of a spinning step, over that of ours with a budget of steps.
MAX_BUSY_COST = 1.5  # On a busy machine: the time of our step with a budget of minutes, over that of one thread.
TRAIN = {"dataset": "xray", "data": "split", "pixels": "original", "network": "yolov8", "image_size": 384, "batch": 3}
STEPS = 20
QUIET_ROUNDS = 5


def run(loads=("quiet", "busy")):
    """Return each row's seconds a step under each load, and whether all runs with `steps` gave the same weights."""
    if torch.get_num_threads() < 2 or torch.cuda.is_available():
        sys.exit("This benchmark needs two threads and no GPU. Unset OMP_NUM_THREADS, or hide the GPU.")
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(Path(scratch))
        runs.time(steps=2)  # It compiles the kernels.
        results = {load: {"quiet": _time_quiet, "busy": _time_busy}[load](runs) for load in loads}
    met = all(result["met"] for result in results.values()) and runs.are_repeatable
    return {"met": met, "cores": cores(), "same_weights": runs.are_repeatable, **results}


def _time_quiet(runs):
    rounds = [(runs.time_spinning(STEPS), runs.time(steps=STEPS)) for _ in range(QUIET_ROUNDS)]
    spinning, ours = map(statistics.median, zip(*rounds, strict=True))
    cost = round(ours / spinning, 3)
    seconds = {"spinning": spinning, "steps": ours, "one thread": runs.time_one_thread()}
    return {"met": cost <= MAX_QUIET_COST, "cost": cost, "seconds_a_step": seconds}


def _time_busy(runs):
    with _busy_processes():
        seconds = {"spinning": runs.time_spinning(2), "steps": runs.time(steps=STEPS)}
        seconds["one thread"] = runs.time_one_thread()
        seconds["minutes"] = runs.time(minutes=2 * STEPS * seconds["one thread"] / 60)
    gain = round(seconds["spinning"] / seconds["steps"], 1)
    cost = round(seconds["minutes"] / seconds["one thread"], 2)
    met = gain >= MIN_BUSY_GAIN and cost <= MAX_BUSY_COST
    return {"met": met, "gain": gain, "cost": cost, "seconds_a_step": seconds}


class Runs:
    """Short trainings on one generated dataset."""

    def __init__(self, folder):
        self.folder = folder
        project = create(folder / "project", 50, ["xray"])
        for stage in ("ingest", "validate", "split"):
            run_stage(project, stage, "xray")
        self.dataset = Dataset.load(project.derived("xray", "split"))
        self.shards = Shards(project.derived("xray", "original"))
        self.cache = ImageCache(folder / "cache", self.shards, self.shards.hashes(), TRAIN["image_size"])
        self.weights = []  # Of each run with all threads and `STEPS` steps.
        self.all_threads = torch.get_num_threads()

    @property
    def are_repeatable(self):
        return all(torch.equal(self.weights[0], weights) for weights in self.weights)

    def time(self, **budget):
        """Train with this budget, and return the mean seconds of a step after the first."""
        job = Job(Train(**TRAIN, **budget), self.dataset, self.shards, Path(tempfile.mkdtemp(dir=self.folder)))
        trainer = Trainer(job, self.cache)
        trainer.epoch_steps = 10**6
        take_step = trainer.learner.step
        ends = []

        def timed_step(*arguments):
            losses = take_step(*arguments)
            ends.append(time.perf_counter())
            return losses

        # The epoch's end is left out, as it would take minutes with spinning threads.
        with patch.object(trainer.learner, "step", timed_step), patch.object(trainer, "_finish_epoch"), trainer.threads:
            trainer.train()
        if budget.get("steps") == STEPS and torch.get_num_threads() == self.all_threads:
            self.weights.append(torch.cat([values.detach().flatten() for values in trainer.learner.model.parameters()]))
        seconds = round((ends[-1] - ends[0]) / (len(ends) - 1), 4)
        logger.info(f"{budget}: {seconds} s a step")
        return seconds

    def time_spinning(self, steps):
        """Time a run whose user has asked for OpenMP's own default."""
        with patch.dict(os.environ, GOMP_SPINCOUNT="300000"):
            return self.time(steps=steps)

    def time_one_thread(self):
        torch.set_num_threads(1)
        try:
            self.time(steps=2)
            return self.time(steps=STEPS)
        finally:
            torch.set_num_threads(self.all_threads)


@contextmanager
def _busy_processes():
    """Keep a process busy for each core that we may run on. They end with the block, or with this process."""
    script = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with ExitStack() as processes:
        for _ in os.sched_getaffinity(0):
            process = processes.enter_context(subprocess.Popen([sys.executable, "-c", script]))
            processes.callback(process.kill)
        yield
