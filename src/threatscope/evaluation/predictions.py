"""The table in which a detector's predictions on many images are evaluated."""

from collections.abc import Iterable, Sequence

import numpy as np
import orjson
import polars as pl

from threatscope.core.detections import NO_DETECTIONS, Detections
from threatscope.datasets.dataset import CORNERS

# A row for each box. The corners are in pixels of the original image. `mask` is COCO's segmentation as JSON, or null.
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
    names: Sequence[str] | pl.Series, detections: Iterable[Detections], classes: Sequence[str]
) -> pl.DataFrame:
    """Return a table of PREDICTIONS, from the detections of the images `names`, in the same order.

    Classes go by name, so that models that number them differently can be scored on one dataset.
    """
    per_image = list(detections)
    image_rows = np.repeat(np.arange(len(names)), [len(image.scores) for image in per_image])
    per_image.append(NO_DETECTIONS)  # So that there is something to concatenate if there are no images.
    boxes_xyxy = np.concatenate([image.boxes_xyxy for image in per_image])
    scores = np.concatenate([image.scores for image in per_image])
    class_ids = np.concatenate([image.class_ids for image in per_image])
    masks = [orjson.dumps(polygons).decode() for image in per_image for polygons in image.polygons or []]
    columns = {
        "image": pl.Series(names, dtype=pl.String).gather(image_rows),
        "class": pl.Series(classes, dtype=pl.String).gather(class_ids),
        "score": scores,
        **dict(zip(CORNERS, boxes_xyxy.T, strict=True)),
        "mask": masks or pl.repeat(None, len(scores), dtype=pl.String, eager=True),
    }
    return pl.DataFrame(columns, PREDICTIONS)
