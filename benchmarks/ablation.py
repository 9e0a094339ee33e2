"""Trains `tuned` on X-ray scans without each of its parts in turn. The whole recipe should score best.

Each row is YOLOv8n from scratch, and gets the same time.
"""

import tempfile
from pathlib import Path

from benchmarks.contest import Contest
from threatscope.training.augmentation.mosaic import MosaicSettings
from threatscope.training.run import train

ROWS = {
    "tuned": {},
    "mosaics of whole scans": {"augmentation": MosaicSettings(), "training_image_size": 416},
    "AdamW": {"optimizer": "AdamW", "lr": 0.002, "momentum": 0.9, "weight_decay": 5e-4},
    "all three levels": {"finest_level_only": False},
    "the stock loss and first boxes": {"class_gain": 0.5, "overlap_power": 6.0, "small_first_boxes": False},
}


def run(minutes=1.0):
    """Return each row's mAP50 on validation and test data, and its number of steps."""
    scores = {}
    budget = {"epochs": None, "minutes": minutes}
    for row, changes in ROWS.items():
        with tempfile.TemporaryDirectory() as scratch:
            contest = Contest("xray", 0, Path(scratch), backbone=None)
            # The job is frozen, so its cached plan is replaced directly.
            vars(contest.job)["plan"] = contest.job.plan.model_copy(update=changes | budget)
            trained = train(contest.job)
            test = contest.score(row, trained.history[-1]["seconds"], trained.weights)
        scores[row] = {"val_map50": round(trained.val_map50, 3), "test_map50": test["map50"], "steps": trained.steps}
    return {"met": max(scores, key=lambda row: scores[row]["val_map50"]) == "tuned", "rows": scores}
