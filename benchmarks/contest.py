"""One real set with its default settings, on which a side can be trained and then scored on test data."""

import logging
import time
from dataclasses import replace

import polars as pl

from benchmarks.models import make_job, prepare_project
from threatscope.config.training import Train
from threatscope.core.decision import DecisionRule
from threatscope.datasets.dataset import Dataset
from threatscope.evaluation import curves
from threatscope.evaluation.result import EvaluationResult, MetricKey
from threatscope.evaluation.scoring import predict_dataset
from threatscope.pipeline.project.best_start import BEST_START
from threatscope.runtime.detector import Detector
from threatscope.runtime.variant import Variant
from threatscope.training.run import train

logger = logging.getLogger(__name__)

SETS = ("xray", "body", "photos")  # Each is named after its kind of image.
DETECTION_RATES = (0.1, 0.25, 0.5, 0.75)
PFA = 0.05


class Contest:
    """The set `name` with the best start for its kind, and any `changes` to those settings. Files go into `scratch`."""

    def __init__(self, name, seed, scratch, **changes):
        settings = {"dataset": name, "data": "split", "pixels": "original", "seed": seed} | BEST_START[name] | changes
        self.scratch = scratch
        self.job = replace(make_job(Train(**settings)), checkpoints=scratch)
        self.dataset = Dataset.load(prepare_project(name).derived(name, "split"))

    def hold_out(self, test_groups, validation_groups):
        """Split the set anew, by group."""
        split = (
            pl.when(pl.col("group").is_in(test_groups))
            .then(pl.lit("test"))
            .when(pl.col("group").is_in(validation_groups))
            .then(pl.lit("val"))
            .otherwise(pl.lit("train"))
        )
        in_use = self.dataset.where(pl.col("split").is_not_null())
        self.dataset = replace(in_use, images=in_use.images.with_columns(split=split))
        self.job = replace(self.job, dataset=self.dataset.where(pl.col("split") != "test"))

    def train_ours(self, minutes):
        """Train for `minutes`, and return the scores."""
        job = replace(self.job, settings=self.job.settings.model_copy(update={"minutes": minutes}))
        started = time.perf_counter()
        cpu_started = time.process_time()
        trained = train(job)
        effort = {"steps": trained.steps, "cpu_seconds": round(time.process_time() - cpu_started)}
        scores = self.score("ours", time.perf_counter() - started, trained.weights)
        return scores | effort | {"val_map50": round(trained.val_map50, 3)}

    def score(self, side, seconds, weights):
        """Return a side's seconds and its scores on test data. Pd and the false boxes are read from the ROC curve."""
        bundle = self.job.save_bundle(self.scratch / "bundle", weights)
        if side == "stock":  # It was trained without our shortcuts.
            bundle = bundle.with_changes({}, variant=Variant())
        test = self.dataset.in_split("test")
        predictions, _ = predict_dataset(Detector(bundle), test, self.job.shards)
        evaluation = EvaluationResult(test, predictions, DecisionRule.shared(test.info.threats, 0.25))
        roc = curves.roc(evaluation)
        result = {"seconds": round(seconds, 1)}
        for metric in ("map50", "map50_95"):
            result[metric] = round(evaluation.observed[MetricKey(metric)], 3)
        if roc and roc[0]["pfa"] is not None:
            result["pd_at_pfa"] = round(max((point["pd"] for point in roc if point["pfa"] <= PFA), default=0), 3)
        result["false_boxes_at_pd"] = {
            str(rate): min(
                (round(point["false_boxes_per_image"], 3) for point in roc if point["pd"] >= rate), default=None
            )
            for rate in DETECTION_RATES
        }
        logger.info(f"{self.job.label}, {side}: {result}")
        return result
