"""Writes a dataset as COCO or YOLO. Image files are copied as they are."""

import posixpath
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
import polars as pl
from ruamel.yaml import YAML

from threatscope.config.names import fold
from threatscope.core.files import write_json
from threatscope.datasets.coco_masks import join_polygons, mask_area, mask_to_polygons
from threatscope.datasets.dataset import CORNERS, MODEL_LABELLED, SLICE, SPLITS, Dataset
from threatscope.datasets.formats.coco import CONVERTED
from threatscope.io.file_names import stem, suffix
from threatscope.io.review_tags import add_tag, remove_tag

Row = dict[str, Any]
SET_ASIDE = "set-aside"


def convert(dataset: Dataset, source: Path, out: Path, to: str) -> list[str]:
    """Returns notes on what the format cannot hold."""
    notes = _write_coco(dataset, source, out) if to == "coco" else _write_yolo(dataset, source, out)
    return notes + [f"Images without usable labels are in {out / SET_ASIDE}."] * (out / SET_ASIDE).exists()


def _write_coco(dataset: Dataset, source: Path, out: Path) -> list[str]:
    images: list[Row] = []
    annotations: list[Row] = []
    for image, boxes, target in _copied(dataset, source, out):
        if image["set_aside"]:
            continue
        extra = {"split": image["supplied_split"], "group": image["group"], "unit": image["unit"]}
        extra |= {name: image[SLICE + name] for name in _given_slices(dataset)}
        size = {"width": image["width"], "height": image["height"]}
        images.append({"id": len(images) + 1, "file_name": target, **size, **{k: v for k, v in extra.items() if v}})
        for box in boxes:
            x1, y1, x2, y2 = (box[corner] for corner in CORNERS)
            annotation = {
                "id": len(annotations) + 1,
                "image_id": len(images),
                "category_id": box["class_id"] + 1,
                "bbox": [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": int(box["crowd"]),
            }
            if box["mask"]:
                annotation |= {
                    "segmentation": orjson.loads(box["mask"]),
                    "area": mask_area(box["mask"], (size["width"], size["height"])),
                }
            if box["area"]:
                annotation["area"] = box["area"]
            if box["difficult"]:
                annotation["attributes"] = {"difficult": True, "is_crowd": box["crowd"]}
            annotations.append(annotation)
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(dataset.info.classes, 1)]
    document = {"info": CONVERTED, "images": images, "categories": categories, "annotations": annotations}
    write_json(out / "annotations.json", document)
    return []


def _write_yolo(dataset: Dataset, source: Path, out: Path) -> list[str]:
    live = dataset.in_use()
    # Ultralytics takes a dataset as all polygons or all boxes.
    masks = live.boxes["mask"].count()
    as_polygons = masks == len(live.boxes)
    for image, boxes, target in _copied(dataset, source, out):
        if image["set_aside"]:
            continue
        size_wh, lines = (image["width"], image["height"]), []
        for box in boxes:
            x1, y1, x2, y2 = (box[corner] for corner in CORNERS)
            parts = mask_to_polygons(box["mask"], size_wh) if as_polygons else []
            values = (
                join_polygons(parts).ravel().tolist() if parts else [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
            )
            shares = (min(1.0, max(0.0, value / size_wh[place % 2])) for place, value in enumerate(values))
            lines.append(f"{box['class_id']} {' '.join(f'{share:.8f}' for share in shares)}\n")
        label = (out / "labels" / target.removeprefix("images/")).with_suffix(".txt")
        label.parent.mkdir(parents=True, exist_ok=True)
        label.write_text("".join(lines))
    supplied = set(live.images["supplied_split"])
    config = {split: f"images/{split}" for split in SPLITS if split in supplied}
    YAML().dump(config | {"names": dict(enumerate(dataset.info.classes))}, out / "data.yaml")

    notes = (
        [] if {"train", "val"} <= supplied else ["data.yaml lacks train or val, because the data came without them."]
    )
    if masks and not as_polygons:
        notes.append(f"Only {masks} of {len(live.boxes)} objects have masks, so all are written as boxes.")
    if crowds := live.boxes["crowd"].sum():
        notes.append(f"YOLO has no crowd flag, so {crowds} crowd boxes are written as ordinary ones.")
    if lost := _given_slices(dataset) + [tie for tie in ("group", "unit") if live.images[tie].count()]:
        notes.append(f"YOLO has no place for {', '.join(lost)}. COCO keeps them.")
    return notes


def _given_slices(dataset: Dataset) -> list[str]:
    return [name for name in dataset.slices if not (name == "difficulty" and dataset.info.difficulty_is_derived)]


def _copied(dataset: Dataset, source: Path, out: Path) -> Iterator[tuple[Row, list[Row], str]]:
    """Copy each image, and give it with its boxes and its new path.

    Those without usable labels go to a folder of their own, where no trainer takes them for clean.
    """
    boxes = dataset.boxes.rows_by_key("image", named=True)
    images = dataset.images.filter(pl.col("set_aside").ne_missing("shipped-twice"))
    mixed = 0 < images["supplied_split"].count() < len(images)
    taken: set[str] = set()
    for image in images.iter_rows(named=True):
        folder = posixpath.join("images", image["supplied_split"] or ("unsplit" if mixed else ""))
        folder = SET_ASIDE if image["set_aside"] else folder
        name = wanted = stem(remove_tag(image["name"]))
        while fold(name) in taken:
            name = f"{wanted}_{len(taken)}" if name == wanted else name + "_"
        taken.add(fold(name))
        target = posixpath.join(folder, name + suffix(image["name"]))
        if image["model_role"]:  # No format has a place for it, but each keeps the name.
            labels = [(box["class"], [box[corner] for corner in CORNERS]) for box in boxes.get(image["name"], [])]
            from_model = labels if image["model_role"] == MODEL_LABELLED else None
            target = add_tag(target, from_model, (image["width"], image["height"]), image["sha256"])
        (out / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / image["name"], out / target)
        yield image, boxes.get(image["name"], []), target
