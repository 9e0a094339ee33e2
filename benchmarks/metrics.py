"""Times our metrics with 1,000 resamples against hotcoco's bootstrap, on 9,000 generated images of 50 boxes each.

hotcoco's bootstrap is paired, so our paired comparison is timed too, and the slower of our two gives the ratio.
hotcoco's 1,000 resamples would take minutes, so its time is extrapolated from 20 and 60.
"""

import hotcoco
import numpy as np
import polars as pl

from benchmarks.timing import time_in_turns
from threatscope.config.evaluation import Evaluate
from threatscope.core.decision import DecisionRule
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import BOXES, CORNERS, IMAGES, SLICE, Dataset, DatasetInfo, findings_table
from threatscope.evaluation.comparison import Comparison
from threatscope.evaluation.metrics import compute_metrics
from threatscope.evaluation.result import EvaluationResult

TARGET = 10  # Times as fast as hotcoco.
IMAGE_COUNT = 9_000
BOXES_PER_IMAGE = 50
RESAMPLES = 1_000
CLASSES = [f"class {number}" for number in range(12)]


def run():
    """Return the seconds of both sides, their ratio, and each side's mAP50-95, which must agree."""
    rng = np.random.default_rng(0)
    image_rows = np.repeat(np.arange(IMAGE_COUNT), rng.integers(0, 4, IMAGE_COUNT))
    labels = np.column_stack(
        [
            image_rows,
            _boxes(rng, len(image_rows)),
            np.ones(len(image_rows)),
            rng.integers(len(CLASSES), size=len(image_rows)),
        ]
    )
    models = [_predictions(rng, labels) for _ in range(2)]
    images = pl.DataFrame(
        {"name": np.arange(IMAGE_COUNT).astype(str), SLICE + "difficulty": rng.choice(["normal", "hard"], IMAGE_COUNT)}
    )
    images = pl.concat([IMAGES.to_frame(), images], how="diagonal").fill_null(1000)
    boxes = pl.concat([BOXES.to_frame(), _table(labels).drop("score").with_columns(crowd=False)], how="diagonal")
    truth = Dataset(DatasetInfo(classes=CLASSES), images, boxes, findings_table([]))
    point = OperatingPoint(thresholds=dict.fromkeys(CLASSES, 0.5))
    rule = DecisionRule.shared(CLASSES, 0.5)
    tables = [_table(model) for model in models]
    scores = {}

    def one_model():
        scores["ours"] = compute_metrics(
            EvaluationResult(truth, tables[0], rule), {"alarm": point}, Evaluate(resamples=RESAMPLES)
        )["map50_95"]

    def paired():
        Comparison.from_results(*(EvaluationResult(truth, table, rule) for table in tables), RESAMPLES).as_json()

    def peer(resamples):
        coco = hotcoco.COCO(_coco_document(labels))
        evaluators = [hotcoco.COCOeval(coco, coco.load_res(model), "bbox") for model in models]
        for evaluator in evaluators:
            evaluator.evaluate()
        scores["hotcoco"] = hotcoco.compare(*evaluators, n_bootstrap=resamples)["metrics_a"]["AP"]

    seconds = time_in_turns(
        {"all metrics": one_model, "paired": paired, "hotcoco 20": lambda: peer(20), "hotcoco 60": lambda: peer(60)}, 1
    )
    seconds["hotcoco 1000"] = round(
        seconds["hotcoco 20"] + (seconds["hotcoco 60"] - seconds["hotcoco 20"]) / 40 * (RESAMPLES - 20), 1
    )
    ratio = round(seconds["hotcoco 1000"] / max(seconds["paired"], seconds["all metrics"]), 1)
    met = ratio >= TARGET and abs(scores["ours"] - scores["hotcoco"]) < 1e-6
    return {"ratio": ratio, "target": TARGET, "met": met, "seconds": seconds, "map50_95": scores}


def _boxes(rng, count):
    """Return (count, 4) random boxes as x, y, width and height."""
    return np.column_stack([rng.uniform(0, 800, (count, 2)), rng.uniform(20, 200, (count, 2))])


def _predictions(rng, labels):
    """Return rows of image, x, y, width, height, score and class: three near each object, and the rest anywhere."""
    near = np.repeat(labels, 3, 0)
    near[:, 1:5] += rng.normal(0, 0.08, (len(near), 4)) * near[:, [3, 4, 3, 4]]
    near[:, 5] = rng.beta(3, 2, len(near))
    image_rows = np.repeat(
        np.arange(IMAGE_COUNT), BOXES_PER_IMAGE - np.bincount(near[:, 0].astype(int), minlength=IMAGE_COUNT)
    )
    far = np.column_stack(
        [
            image_rows,
            _boxes(rng, len(image_rows)),
            rng.beta(1, 12, len(image_rows)),
            rng.integers(len(CLASSES), size=len(image_rows)),
        ]
    )
    return np.concatenate([near, far])


def _table(rows):
    """Return rows from `_predictions` as the table that our evaluation reads."""
    corners = np.column_stack([rows[:, 1:3], rows[:, 1:3] + rows[:, 3:5]])
    columns = {
        "image": rows[:, 0].astype(int).astype(str),
        "class": np.array(CLASSES)[rows[:, 6].astype(int)],
        "score": rows[:, 5],
    }
    return pl.DataFrame(columns | dict(zip(CORNERS, corners.T, strict=True))).with_columns(mask=pl.lit(None, pl.String))


def _coco_document(labels):
    return {
        "images": [{"id": image, "width": 1000, "height": 1000} for image in range(IMAGE_COUNT)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES)],
        "annotations": [
            {
                "id": number,
                "image_id": int(row[0]),
                "category_id": int(row[6]),
                "bbox": row[1:5],
                "area": row[3] * row[4],
                "iscrowd": 0,
            }
            for number, row in enumerate(labels.tolist(), 1)
        ],
    }
