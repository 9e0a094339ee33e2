"""Writes a scan's results as a COCO file, which is valid JSON after each result."""

import logging
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from threatscope.core.results import Detection, Result
from threatscope.serving.scanning.appendable_json import AppendableJson, read_appendable_json
from threatscope.serving.scanning.file_locks import check_may_overwrite, unused_name

logger = logging.getLogger(__name__)

LEAST_POLYGON_VALUES = 6  # The x and y of three points.

Entry = dict[str, Any]


class CocoFile:
    """A COCO file to which results are added one by one.

    An image that could not be read, or was referred with no threat found, is listed under `unjudged`. Under `images` it
    would have no annotation, and would pass for clean.

    Without `scores`, the file holds labels for a person to correct, and lists referred images like any other. With
    `resume`, entries are added to an earlier scan's; otherwise they replace them. `context` names the classes that are
    no threat, so that `threatscope score` passes over them.
    """

    def __init__(
        self,
        path: Path,
        classes: list[str],
        description: str,
        scores: bool = True,
        resume: bool = False,
        context: Collection[str] = (),
    ) -> None:
        self.check(path)
        self._classes = classes
        self._with_scores = scores
        categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
        info: Entry = {"description": description}
        if context:
            info["context"] = list(context)
        fixed = {"info": info, "categories": categories}
        lists: dict[str, list[Entry]] = {"images": [], "annotations": []}
        if scores:
            lists["unjudged"] = []
        if resume and path.is_file() and path.stat().st_size:
            lists |= _read_earlier_lists(path, fixed)
        self._json = AppendableJson(path, fixed, lists)
        self._image_id = max((image["id"] for image in lists["images"]), default=0)
        self._annotation_id = max((annotation["id"] for annotation in lists["annotations"]), default=0)
        self._earlier_images = {image["file_name"]: image for image in lists["images"]}

    @staticmethod
    def check(path: Path) -> None:
        """Raise `UsageError` for a file that no scan wrote, or that another scan is writing."""
        check_may_overwrite(path, b'{"info":{"description":"Model-labelled')

    def add(self, result: Result, context: Collection[str] = ()) -> None:
        """Write one image's result to the file. `context` names the classes that are no threat."""
        verdict = {key: value for key, value in result.as_json().items() if key not in ("source", "detections")}
        if result.faint is not None:
            verdict["faint"] = [
                [self._category_id(detection), *_xywh(detection), detection.score] for detection in result.faint
            ]
        has_threat = any(detection.name not in context for detection in result.detections)
        earlier = self._earlier_images.pop(result.source, None)
        is_only_referred = bool(result.reasons) and not has_threat
        if result.error or (self._with_scores and is_only_referred):
            if self._with_scores:
                self._json.extend("unjudged", [{"file_name": result.source} | verdict])
            return
        if earlier and _is_same_result(earlier, result):
            return  # A restart scans it again, and its boxes would count twice.
        self._image_id += 1
        width, height = result.size_wh
        image = {"id": self._image_id, "file_name": result.source, "width": width, "height": height}
        if self._with_scores:
            image |= verdict
        elif result.reasons:
            image["reasons"] = result.reasons
        # The boxes come first: after a kill between the two, no image is listed without its boxes.
        self._json.extend("annotations", self._number_annotations(result))
        self._json.extend("images", [image])

    def close(self) -> None:
        """Remove the file's spare room, and unlock it."""
        self._json.close()

    def _number_annotations(self, result: Result) -> list[Entry]:
        """Return the result's boxes as COCO annotations of the latest image, each with the next free id."""
        annotations = []
        for detection in result.detections:
            self._annotation_id += 1
            x1, y1, x2, y2 = detection.box_xyxy
            annotation = {
                "id": self._annotation_id,
                "image_id": self._image_id,
                "category_id": self._category_id(detection),
                "bbox": _xywh(detection),
                "area": round((x2 - x1) * (y2 - y1), 2),
                "iscrowd": 0,
                "segmentation": [part for part in detection.polygons or [] if len(part) >= LEAST_POLYGON_VALUES],
            }
            if self._with_scores:
                annotation |= {"score": detection.score, "file_name": result.source}
            annotations.append(annotation)
        return annotations

    def _category_id(self, detection: Detection) -> int:
        return self._classes.index(detection.name) + 1


def _xywh(detection: Detection) -> list[float]:
    x1, y1, x2, y2 = detection.box_xyxy
    return [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]


def _read_earlier_lists(path: Path, fixed: Entry) -> dict[str, list[Entry]]:
    """Return the lists of an earlier scan's file. One that cannot be continued is renamed, and gives no lists."""
    document = read_appendable_json(path)
    if document is None:
        obstacle = "is damaged"
    elif _model_identity(document) != _model_identity(fixed):
        obstacle = "is another model's"
    else:
        try:
            image_ids = {image["id"] for image in document["images"]}
            annotations = [entry for entry in document["annotations"] if entry["image_id"] in image_ids]
        except (KeyError, TypeError):
            obstacle = "is damaged"
        else:
            return {"images": document["images"], "annotations": annotations, "unjudged": document.get("unjudged", [])}
    kept = path.rename(unused_name(path))
    logger.warning(f"{path} {obstacle}, so it is kept as {kept} and a new one is begun.")
    return {}


def _model_identity(document: Entry) -> tuple[Any, Any]:
    """Return the description and the classes, which tell one model's file from another's."""
    info = document.get("info")
    description = info.get("description") if isinstance(info, dict) else None
    return description, document.get("categories")


def _is_same_result(image: Entry, result: Result) -> bool:
    """Return whether an entry of `images` records this result. A score's last digits vary with the image's batch."""
    return (
        (image.get("width"), image.get("height")) == result.size_wh
        and (image.get("decision"), image.get("reasons")) == (result.decision, result.reasons)
        and math.isclose(image.get("score") or 0, result.score or 0, rel_tol=1e-4)
    )
