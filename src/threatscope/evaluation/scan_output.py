"""Reads what a COCO file from `threatscope scan --coco` holds beyond its list of boxes.

Such a file lists the images that were read, and has the faint boxes, which scored under the model's thresholds. mAP
would mislead without either.
"""

from typing import Any

import polars as pl

from threatscope.datasets.formats.coco import normalise_id

Json = dict[str, Any]

# Detectors give boxes down to about 0.001. A file with none under this was probably cut at a threshold.
TRUNCATED_ABOVE = 0.05


def is_from_scan(document: Any) -> bool:
    """Return whether `threatscope scan` wrote this JSON document."""
    info = document.get("info") if isinstance(document, dict) else None
    return isinstance(info, dict) and str(info.get("description")).startswith("Model-labelled by")


def scanned_images(document: Json) -> list[Json]:
    """Return the entries of all images in a scan's file, those that it could not judge included."""
    return [*document.get("images", []), *document.get("unjudged", [])]


def has_faint_boxes(document: Any) -> bool:
    """Return whether a scan wrote faint boxes for every image that it read. `scan --watch` writes none."""
    if not is_from_scan(document):
        return False
    read = [image for image in scanned_images(document) if "error" not in image]
    return bool(read) and all("faint" in image for image in read)


def with_faint_boxes(document: Json) -> list[Json]:
    """Return a scan's detections, and the boxes under its thresholds, as COCO results.

    The faint boxes have no masks, so all masks are left out: their mAP would stop at the threshold.
    """
    listed = {normalise_id(image["id"]) for image in document["images"]}  # A killed scan may have boxes of one more.
    results = [
        entry | {"segmentation": None} for entry in document["annotations"] if normalise_id(entry["image_id"]) in listed
    ]
    for image in scanned_images(document):
        for category, *bbox, score in image.get("faint", []):
            results.append({"file_name": image["file_name"], "category_id": category, "bbox": bbox, "score": score})
    return results


def truncation_notes(document: Any, predictions: pl.DataFrame, threshold: float) -> list[str]:
    """Return a note if the results seem to have been cut off at a score threshold, and no note otherwise."""
    lowest = min(predictions["score"], default=0)
    if has_faint_boxes(document) or (lowest < TRUNCATED_ABOVE and not is_from_scan(document)):
        return []
    figures = "mAP, Pd and Pfa are" if lowest > threshold else "mAP is"
    return [
        f"The results have no score under {lowest:.3g}. If they were cut at a threshold, {figures} too low. "
        "Give all boxes down to a score of 0.001; or, for a bundle, use `threatscope evaluate`."
    ]
