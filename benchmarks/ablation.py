"""`tuned` on X-ray scans without each of its parts in turn, for the same time. Scores are on validation data."""

import tempfile
from pathlib import Path

from benchmarks.train import Race
from threatscope.training.mosaics import Mosaics
from threatscope.training.recipes import WINDOWS
from threatscope.training.run import train

ROWS = {
    "tuned": {},
    "mosaics of whole scans": {"augmentation": Mosaics(), "canvas": 416},
    "AdamW": {"optimizer": "AdamW", "lr": 0.002, "momentum": 0.9, "weight_decay": 5e-4},
    "all three levels": {"finest_level_only": False},
    "the stock loss and first boxes": {"class_gain": 0.5, "overlap_power": 6.0, "small_first_boxes": False},
    "no mined false alarms": {"augmentation": WINDOWS["xray"].model_copy(update={"mined": 0.0})},
}


def run(minutes=1.0):
    scores = {}
    for row, changes in ROWS.items():
        with tempfile.TemporaryDirectory() as scratch:
            job = Race("xray", 0, Path(scratch)).job
            vars(job)["plan"] = job.plan.model_copy(update=changes | {"epochs": None, "minutes": minutes})
            trained = train(job)
        scores[row] = {"val_map50": round(trained.val_map50, 3), "steps": trained.steps}
    return {"met": max(scores, key=lambda row: scores[row]["val_map50"]) == "tuned", "rows": scores}
