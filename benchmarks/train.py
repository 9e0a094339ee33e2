"""Races our default against Ultralytics' trainer. Both have the same network on the same pretrained backbone, and the
same initial weights, split, cores and evaluator.

Each side's time runs from its files to its weights. Ours includes validation, and the peer does none.
"""

import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks.contest import SETS, Contest
from benchmarks.stock import Stock, write_yolo
from threatscope.core.environment import cores
from threatscope.training.trainer import initial_model

TARGET = 4  # Times as fast as Ultralytics, on every set.
SHARES = (1 / 20, 1 / 10, 1 / 5, 1 / 2, 1)  # Of the peer's time. Each is a run of its own, until one is enough.
LEAST_MAP50 = 0.005  # A peer below this has learnt nothing, and the time to match it is no measure.


def run(minutes=20.0, sets=SETS, seeds=(0,)):
    """Return each set's races and its median speed-up. `ratio` is the lowest of those."""
    with redirect_stdout(sys.stderr):
        rows = {name: [race(name, minutes, seed) for seed in seeds] for name in sets}
    ratios = {name: statistics.median(row["ratio"] or 0 for row in races) for name, races in rows.items()}
    ratio = min(ratios.values())
    return {"ratio": ratio, "target": TARGET, "met": ratio >= TARGET, "cores": cores(), "ratios": ratios, "sets": rows}


def race(name, minutes, seed):
    """Train the peer for `minutes`, and return how much sooner we reach its mAP50."""
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(name, seed, Path(scratch))
        stock = train_stock(contest, minutes)
        tries = []
        ratio = 0
        for share in SHARES:
            tries.append(contest.train_ours(share * minutes))
            if tries[-1]["map50"] >= stock["map50"]:
                ratio = round(stock["seconds"] / tries[-1]["seconds"], 1)
                break
    return {
        "seed": seed,
        "backbone": contest.job.settings.backbone,
        "ratio": ratio if stock["map50"] >= LEAST_MAP50 else None,
        "stock": stock,
        "ours": tries,
    }


def train_stock(contest, minutes):
    """Train with Ultralytics for `minutes`, and return its scores."""
    job = contest.job
    data = write_yolo(contest.scratch / "yolo", job)
    torch.manual_seed(job.settings.seed)  # As our trainer does, before it builds the network.
    model, _ = initial_model(job)
    started = time.perf_counter()
    trainer = Stock(data, model, job.plan, minutes, job.settings.seed)
    trainer.train()
    return contest.score("stock", time.perf_counter() - started, trainer.ema.ema.state_dict())
