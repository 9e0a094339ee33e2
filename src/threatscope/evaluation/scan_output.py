"""What `score` must know of a results file beyond its list of boxes, so that its figures do not mislead."""

from typing import Any

import polars as pl

from threatscope.datasets.formats.coco import normalise_id

Json = dict[str, Any]

# Detectors give boxes down to about 0.001. A file with none under this was probably cut at a threshold.
CUT_ABOVE = 0.05


def is_from_scan(document: Any) -> bool:
    info = document.get("info") if isinstance(document, dict) else None
    return isinstance(info, dict) and str(info.get("description")).startswith("Model-labelled by")


def scanned_images(document: Json) -> list[Json]:
    """The entries of all images in a scan's file, those that it could not judge included."""
    return [*document.get("images", []), *document.get("unjudged", [])]


def has_faint_boxes(document: Any) -> bool:
    """Whether every image that the scan read has them. Those that a watch added later have none."""
    read = [image for image in scanned_images(document) if "error" not in image] if is_from_scan(document) else []
    return bool(read) and all("faint" in image for image in read)


def with_faint_boxes(document: Json) -> list[Json]:
    """A scan's detections, and the boxes under its thresholds, as COCO results.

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


def cut_note(document: Any, predictions: pl.DataFrame, threshold: float) -> list[str]:
    """A note if the file seems to stop at a threshold, and none otherwise."""
    lowest = min(predictions["score"], default=0)
    if has_faint_boxes(document) or (lowest < CUT_ABOVE and not is_from_scan(document)):
        return []
    figures = "mAP, Pd and Pfa are" if lowest > threshold else "mAP is"
    return [
        f"The results have no score under {lowest:.3g}. If they were cut at a threshold, {figures} too low. "
        "Give all boxes down to a score of 0.001; or, for a bundle, use `threatscope evaluate`."
    ]
