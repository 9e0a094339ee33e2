"""What a detector found, for one image and as a table for many."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import orjson
import polars as pl
from numpy.typing import NDArray

from threatscope.core.decision import Reason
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
    reasons: Sequence[Reason] = ()  # Why the image is referred, whatever its boxes.


NOTHING_FOUND = Found(np.empty((0, 4)), np.empty(0), np.empty(0, np.int64))


def predictions_table(names: Sequence[str] | pl.Series, found: Iterable[Found], classes: Sequence[str]) -> pl.DataFrame:
    """Classes go by name, so that models that number them differently can be scored on one dataset."""
    names, found = pl.Series(names, dtype=pl.String), list(found)
    counts = [len(one.scores) for one in found]
    boxes, scores, class_ids = (np.concatenate([one[field] for one in (NOTHING_FOUND, *found)]) for field in range(3))
    masks = [orjson.dumps(parts).decode() for one in found for parts in one.polygons or []]
    columns = {
        "image": names.gather(np.repeat(np.arange(len(names)), counts)),
        "class": pl.Series(classes, dtype=pl.String).gather(class_ids),
        "score": scores,
        **dict(zip(CORNERS, boxes.T, strict=True)),
        "mask": masks or pl.repeat(None, len(scores), dtype=pl.String, eager=True),
    }
    return pl.DataFrame(columns, PREDICTIONS)
