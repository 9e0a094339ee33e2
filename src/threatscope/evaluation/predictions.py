"""What a detector found, for one image and as a table for many."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import orjson
import polars as pl
from numpy.typing import NDArray

from threatscope.data.dataset import CORNERS
from threatscope.data.geometry import Floats

SCORE_FLOOR = 0.001
MOST_BOXES = 100  # COCO's limit

PREDICTIONS = pl.Schema(
    {
        "image": pl.String,
        "class": pl.String,
        "score": pl.Float64,
        **dict.fromkeys(CORNERS, pl.Float64),
        "mask": pl.String,
    }
)


class Found(NamedTuple):
    """One image's boxes, best first."""

    boxes_xyxy: Floats
    scores: Floats
    class_ids: NDArray[np.int64]
    polygons: list[list[list[float]]] | None = None


def predictions_table(names: Iterable[str], found: Iterable[Found], classes: Sequence[str]) -> pl.DataFrame:
    """Classes go by name, so that models that number them differently can be scored on one dataset."""
    rows = []
    for name, (boxes, scores, class_ids, polygons) in zip(names, found, strict=True):
        masks = [orjson.dumps(parts).decode() for parts in polygons] if polygons else [None] * len(scores)
        for box, score, class_id, mask in zip(boxes.tolist(), scores.tolist(), class_ids, masks, strict=True):
            rows.append((name, classes[class_id], score, *box, mask))
    return pl.DataFrame(rows, PREDICTIONS, orient="row")
