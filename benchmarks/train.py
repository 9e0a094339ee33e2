"""`tuned` against stock Ultralytics: the same YOLOv8n, initial weights, split, cores and evaluator.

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

from benchmarks.models import job_of, prepared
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

TARGET = 2
SIZES = {"xray": 416, "body": 640, "photos": 320}
LEADS = {"xray": 0.1, "body": 0.05, "photos": 0.0}  # Of mAP50, at equal time.
SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)  # Of the peer's time. Each is a run of its own, until one is enough.
LEAST_MAP50 = 0.005  # A peer below this has learnt nothing, and the time to match it is no measure.
DETECTION_RATES = (0.1, 0.25, 0.5, 0.75)


def run(minutes=20.0, sets=tuple(SIZES), seeds=(0,)):
    with redirect_stdout(sys.stderr):
        rows = {name: [compare(name, minutes, seed) for seed in seeds] for name in sets}
    leads = {name: round(statistics.mean(one["lead"] for one in own), 3) for name, own in rows.items()}
    ratios = [one["ratio"] for one in rows.get("xray") or rows[sets[0]]]
    ratio = None if None in ratios else statistics.median(ratios)
    met = (ratio or 0) >= TARGET and all(lead >= LEADS[name] for name, lead in leads.items())
    return {"ratio": ratio, "target": TARGET, "met": met, "cores": cores(), "leads": leads, "sets": rows}


def compare(name, minutes, seed):
    with tempfile.TemporaryDirectory() as scratch:
        race = Race(name, seed, Path(scratch))
        stock, tries = race.stock(minutes), []
        for share in SHARES:
            tries.append(race.ours(share * minutes))
            if tries[-1]["map50"] >= stock["map50"]:
                break
        # What a run takes beyond its budget comes out of the budget.
        equal = race.ours((stock["seconds"] - tries[-1]["seconds"]) / 60 + share * minutes)
    enough = next((one for one in (tries[-1], equal) if one["map50"] >= stock["map50"]), None)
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
    def __init__(self, name, seed, scratch):
        project, self.scratch = prepared(name), scratch
        given = {"dataset": name, "data": "split", "pixels": "original", "image_size": SIZES[name], "seed": seed}
        self.job = replace(job_of(Train(network="yolov8", **given)), checkpoints=scratch)
        self.test = Dataset.load(project.derived(name, "split")).in_split("test")

    def stock(self, minutes):
        data, settings = write_yolo(self.scratch / "yolo", self.job), self.job.settings
        torch.manual_seed(settings.seed)  # As our trainer does, before it builds the network.
        first = initial_model(self.job)[0].state_dict()
        started = time.perf_counter()
        (trainer := Stock(data, first, settings.image_size, minutes, settings.seed)).train()
        return self.scored("stock", time.perf_counter() - started, trainer.ema.ema.state_dict())

    def ours(self, minutes):
        job, started = (
            replace(self.job, settings=self.job.settings.model_copy(update={"minutes": minutes})),
            time.time(),
        )
        trained = train(job)
        return self.scored("ours", time.time() - started, trained.weights)

    def scored(self, who, seconds, weights):
        about, bundle = self.test.info, self.job.save_bundle(self.scratch / "bundle", weights)
        predictions, _ = predict_dataset(Detector(bundle), self.test, self.job.shards)
        evaluation = EvaluationResult(self.test, predictions, DecisionRule.shared(about.threats, 0.25))
        roc = curves.roc(evaluation)
        false_boxes = {
            str(rate): min((round(one["false_boxes_per_image"], 3) for one in roc if one["pd"] >= rate), default=None)
            for rate in DETECTION_RATES
        }
        result = {"seconds": round(seconds, 1), "map50": round(evaluation.observed[MetricKey("map50")], 3)}
        logger.info(f"{self.job.label}, {who}: {result}, false boxes an image by Pd {false_boxes}")
        return result | {"false_boxes_at_pd": false_boxes}
