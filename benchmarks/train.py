"""Races `tuned` against stock Ultralytics, with the same YOLOv8n, initial weights, split, cores and evaluator.

Each side's time runs from its files to its weights. Ours includes validation, and the peer does none.
"""

import logging
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.models import make_job, prepare_project
from benchmarks.stock import Stock, write_yolo
from threatscope.config.training import Train
from threatscope.core.decision import DecisionRule
from threatscope.core.environment import cores
from threatscope.datasets.dataset import Dataset
from threatscope.evaluation import curves
from threatscope.evaluation.result import EvaluationResult, MetricKey
from threatscope.evaluation.scoring import predict_dataset
from threatscope.runtime.detector import Detector
from threatscope.training.run import train
from threatscope.training.trainer import initial_model

logger = logging.getLogger(__name__)

TARGET = 2  # Times as fast as Ultralytics.
SIZES = {"xray": 416, "body": 640, "photos": 320}
LEADS = {"xray": 0.1, "body": 0.05, "photos": 0.0}  # The least lead in mAP50, at equal time.
SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)  # Of the peer's time. Each is a run of its own, until one is enough.
LEAST_MAP50 = 0.005  # A peer below this has learnt nothing, and the time to match it is no measure.
DETECTION_RATES = (0.1, 0.25, 0.5, 0.75)


def run(minutes=20.0, sets=tuple(SIZES), seeds=(0,)):
    """Return each set's races, our mean lead in mAP50, and the median speed-up on `xray` or else the first set."""
    with redirect_stdout(sys.stderr):
        rows = {name: [compare(name, minutes, seed) for seed in seeds] for name in sets}
    leads = {name: round(statistics.mean(race["lead"] for race in races), 3) for name, races in rows.items()}
    ratios = [race["ratio"] for race in rows.get("xray") or rows[sets[0]]]
    ratio = None if None in ratios else statistics.median(ratios)
    met = (ratio or 0) >= TARGET and all(lead >= LEADS[name] for name, lead in leads.items())
    return {"ratio": ratio, "target": TARGET, "met": met, "cores": cores(), "leads": leads, "sets": rows}


def compare(name, minutes, seed):
    """Train the peer for `minutes`. Return how much sooner we reach its mAP50, and our lead after equal time."""
    with tempfile.TemporaryDirectory() as scratch:
        race = Race(name, seed, Path(scratch))
        stock = race.train_stock(minutes)
        tries = []
        for share in SHARES:
            tries.append(race.train_ours(share * minutes))
            if tries[-1]["map50"] >= stock["map50"]:
                break
        # What a run takes beyond its budget comes out of the budget.
        equal = race.train_ours((stock["seconds"] - tries[-1]["seconds"]) / 60 + share * minutes)
    enough = next((result for result in (tries[-1], equal) if result["map50"] >= stock["map50"]), None)
    ratio = round(stock["seconds"] / enough["seconds"], 1) if enough else 0
    return {
        "seed": seed,
        "ratio": ratio if stock["map50"] >= LEAST_MAP50 else None,
        "lead": round(equal["map50"] - stock["map50"], 3),
        "stock": stock,
        "shorter": tries,
        "equal_time": equal,
    }


class Race:
    """One real set and one seed, on which either side can be trained and scored. Files go into `scratch`."""

    def __init__(self, name, seed, scratch):
        project = prepare_project(name)
        self.scratch = scratch
        settings = {"dataset": name, "data": "split", "pixels": "original", "image_size": SIZES[name], "seed": seed}
        self.job = replace(make_job(Train(network="yolov8", **settings)), checkpoints=scratch)
        self.test = Dataset.load(project.derived(name, "split")).in_split("test")

    def train_stock(self, minutes):
        """Train stock Ultralytics for `minutes`, and return its scores."""
        data = write_yolo(self.scratch / "yolo", self.job)
        settings = self.job.settings
        torch.manual_seed(settings.seed)  # As our trainer does, before it builds the network.
        initial_weights = initial_model(self.job)[0].state_dict()
        started = time.perf_counter()
        trainer = Stock(data, initial_weights, settings.image_size, minutes, settings.seed)
        trainer.train()
        return self.score("stock", time.perf_counter() - started, trainer.ema.ema.state_dict())

    def train_ours(self, minutes):
        """Train with `tuned` for `minutes`, and return its scores."""
        job = replace(self.job, settings=self.job.settings.model_copy(update={"minutes": minutes}))
        started = time.time()
        trained = train(job)
        return self.score("ours", time.time() - started, trained.weights)

    def score(self, side, seconds, weights):
        """Return a side's seconds, its test mAP50, and its false boxes per image at each of DETECTION_RATES."""
        bundle = self.job.save_bundle(self.scratch / "bundle", weights)
        predictions, _ = predict_dataset(Detector(bundle), self.test, self.job.shards)
        evaluation = EvaluationResult(self.test, predictions, DecisionRule.shared(self.test.info.threats, 0.25))
        roc = curves.roc(evaluation)
        false_boxes = {}
        for rate in DETECTION_RATES:
            at_rate = [round(point["false_boxes_per_image"], 3) for point in roc if point["pd"] >= rate]
            false_boxes[str(rate)] = min(at_rate, default=None)
        result = {"seconds": round(seconds, 1), "map50": round(evaluation.observed[MetricKey("map50")], 3)}
        logger.info(f"{self.job.label}, {side}: {result}, false boxes an image by Pd {false_boxes}")
        return result | {"false_boxes_at_pd": false_boxes}
