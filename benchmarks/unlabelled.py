"""Trains on 300 labelled X-ray scans, alone and with the other training scans as unlabelled images, for equal times.

The unlabelled images should add 5 points of mAP50 on test data. Labelling them counts within the time.
"""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import polars as pl

from benchmarks.contest import Contest
from threatscope.core.environment import cores
from threatscope.datasets.unlabelled import UnlabelledImages

LABELLED_IMAGES = 300
TARGET = 0.05


def run(minutes=20.0, seeds=(0,)):
    """Return both sides' test scores for each seed, and the mean gain in mAP50."""
    rows = [compare(minutes, seed) for seed in seeds]
    gain = round(statistics.mean(row["with_unlabelled"]["map50"] - row["labels_alone"]["map50"] for row in rows), 3)
    return {"gain": gain, "target": TARGET, "met": gain >= TARGET, "minutes": minutes, "cores": cores(), "rows": rows}


def compare(minutes, seed):
    """Train each side for `minutes`, and return their scores."""
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest("xray", seed, Path(scratch))
        others = contest.job.training.images.sort("sha256")[LABELLED_IMAGES:]
        contest.job = replace(
            contest.job, dataset=contest.job.dataset.where(~pl.col("name").is_in(others["name"].to_list()))
        )
        labels_alone = contest.train_ours(minutes)
        contest.job = replace(contest.job, unlabelled=UnlabelledImages(others, contest.job.shards))
        return {"seed": seed, "labels_alone": labels_alone, "with_unlabelled": contest.train_ours(minutes)}
