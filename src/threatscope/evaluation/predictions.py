"""What a detector found, for one image and as a table for many."""

from collections.abc import Iterable, Sequence

import numpy as np
import orjson
import polars as pl

from threatscope.core.detections import NO_DETECTIONS, Detections
from threatscope.datasets.dataset import CORNERS

PREDICTIONS = pl.Schema(
    {
        "image": pl.String,
        "class": pl.String,
        "score": pl.Float64,
        **dict.fromkeys(CORNERS, pl.Float64),
        "mask": pl.String,
    }
)


def predictions_table(
    names: Sequence[str] | pl.Series, found: Iterable[Detections], classes: Sequence[str]
) -> pl.DataFrame:
    """Classes go by name, so that models that number them differently can be scored on one dataset."""
    names, found = pl.Series(names, dtype=pl.String), list(found)
    counts = [len(one.scores) for one in found]
    boxes, scores, class_ids = (np.concatenate([one[field] for one in (NO_DETECTIONS, *found)]) for field in range(3))
    masks = [orjson.dumps(parts).decode() for one in found for parts in one.polygons or []]
    columns = {
        "image": names.gather(np.repeat(np.arange(len(names)), counts)),
        "class": pl.Series(classes, dtype=pl.String).gather(class_ids),
        "score": scores,
        **dict(zip(CORNERS, boxes.T, strict=True)),
        "mask": masks or pl.repeat(None, len(scores), dtype=pl.String, eager=True),
    }
    return pl.DataFrame(columns, PREDICTIONS)
