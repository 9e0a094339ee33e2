"""Matches predictions to labels by COCO's rules, with the hotcoco library.

The tables of labels and predictions have two extra columns here: `row`, the place of their image in `truth.images`,
and `class_id`, which counts from 0.
"""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

import hotcoco
import numpy as np
import orjson
import polars as pl
from numpy.typing import NDArray

from threatscope.core.arrays import Floats
from threatscope.datasets.coco_masks import to_rle
from threatscope.datasets.dataset import CORNERS, Dataset

IouType = Literal["bbox", "segm"]

IOU_STEPS = 10  # COCO's IoU thresholds are 0.50, 0.55, ... 0.95.
LARGEST_AREA = 1e10  # In pixels. COCO's stand-in for no limit.
# COCO sizes an object by its annotation's `area`, which is its mask's. The box's area stands in where there is none.
OBJECT_AREA = pl.col("area").fill_null((pl.col("x2") - pl.col("x1")) * (pl.col("y2") - pl.col("y1")))


def match_predictions(
    truth: Dataset, labels: pl.DataFrame, predictions: pl.DataFrame, class_count: int, iou_type: IouType
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return two (IOU_STEPS, predictions) arrays: whether each is matched to a label, and whether it is ignored."""
    matched = np.zeros((IOU_STEPS, len(predictions)), bool)
    ignored = np.zeros_like(matched)
    # A box is false if its image has no object of its class. Leaving those boxes out saves most of the time.
    matchable = predictions.with_row_index("position").join(
        labels, ["row", "class_id"], how="semi", maintain_order="left"
    )
    if matchable.is_empty():
        return matched, ignored

    evaluator = run_coco_evaluator(truth, labels, matchable, class_count, iou_type, {"all": (0, LARGEST_AREA)})
    cells = [cell for cell in evaluator.eval_imgs if cell and cell["dtIds"]]  # One for each image and class.
    indexes = [coco_id - 1 for cell in cells for coco_id in cell["dtIds"]]
    positions = matchable["position"].to_numpy()[indexes]
    for step in range(IOU_STEPS):
        matched[step, positions] = [flag for cell in cells for flag in cell["dtMatches"][step]]
        ignored[step, positions] = [flag for cell in cells for flag in cell["dtIgnore"][step]]
    return matched, ignored


def run_coco_evaluator(
    truth: Dataset,
    labels: pl.DataFrame,
    predictions: pl.DataFrame,
    class_count: int,
    iou_type: IouType,
    area_ranges: Mapping[str, tuple[float, float]],
) -> hotcoco.COCOeval:
    """Return hotcoco's evaluator, after it has matched the predictions within each named range of object area."""
    sizes_wh = truth.images.select("width", "height").fill_null(0).rows()  # Only masks need them.
    annotations = _annotations(labels)
    predicted_masks = None
    if iou_type == "segm":
        predicted_masks = _masks_as_rle(predictions, sizes_wh)
        for annotation, mask in zip(annotations, _masks_as_rle(labels, sizes_wh), strict=True):
            annotation["segmentation"] = mask

    coco = hotcoco.COCO(
        {
            "images": [{"id": row, "width": width, "height": height} for row, (width, height) in enumerate(sizes_wh)],
            "categories": [{"id": class_id, "name": str(class_id)} for class_id in range(class_count)],
            "annotations": annotations,
        }
    )
    image_rows, scores, class_ids = (predictions[name].to_numpy() for name in ("row", "score", "class_id"))
    columns = [image_rows, _boxes_xywh(predictions), scores, class_ids]
    results = coco.load_res(np.column_stack(columns).astype(float), segmentation=predicted_masks)
    evaluator = hotcoco.COCOeval(coco, results, iou_type)
    evaluator.params.areaRng = [list(limits) for limits in area_ranges.values()]
    evaluator.params.areaRngLbl = list(area_ranges)
    with warnings.catch_warnings(action="ignore"):  # hotcoco warns that these are not COCO's own area ranges.
        evaluator.evaluate()
    return evaluator


def _annotations(labels: pl.DataFrame) -> list[dict[str, Any]]:
    """Return the labels as COCO annotations, numbered from 1."""
    rows = zip(labels.select("row", "class_id", "crowd", OBJECT_AREA).rows(), _boxes_xywh(labels).tolist(), strict=True)
    return [
        {"id": number, "image_id": row, "category_id": class_id, "bbox": box, "area": area, "iscrowd": int(crowd)}
        for number, ((row, class_id, crowd, area), box) in enumerate(rows, 1)
    ]


def _masks_as_rle(table: pl.DataFrame, sizes_wh: list[Any]) -> list[Any]:
    return [to_rle(orjson.loads(mask or "[]"), sizes_wh[row]) for mask, row in table.select("mask", "row").rows()]


def _boxes_xywh(table: pl.DataFrame) -> Floats:
    boxes_xyxy = table.select(CORNERS).to_numpy()
    return np.column_stack([boxes_xyxy[:, :2], boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]])
