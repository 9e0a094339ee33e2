"""Writes a dataset as COCO or YOLO. Image files are copied as they are."""

import posixpath
import shutil
from pathlib import Path
from typing import Any, NamedTuple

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


class _ExportedImage(NamedTuple):
    image: Row  # A row of the dataset's images.
    boxes: list[Row]
    path: str  # Inside the output folder.


def convert(dataset: Dataset, source: Path, out: Path, to: str) -> list[str]:
    """Write the dataset, whose files are in `source`, to the folder `out` as `coco` or `yolo`.

    Returns notes for the user on what the format cannot hold.
    """
    exported = _copy_images(dataset, source, out)
    notes = []
    if to == "coco":
        _write_coco(dataset, exported, out)
    else:
        in_use = dataset.in_use()
        _write_yolo(in_use, exported, out)
        notes += _yolo_limitations(in_use)
    if (out / SET_ASIDE).exists():
        notes.append(f"Images without usable labels are in {out / SET_ASIDE}.")
    return notes


def _copy_images(dataset: Dataset, source: Path, out: Path) -> list[_ExportedImage]:
    """Copy the image files to `out`, and return the images that are in use.

    Images without usable labels go to a folder of their own, where no trainer takes them for clean.
    """
    boxes_by_image = dataset.boxes.rows_by_key("image", named=True)
    images = dataset.images.filter(pl.col("set_aside").ne_missing("shipped-twice"))
    is_partly_split = 0 < images["supplied_split"].count() < len(images)
    folder_without_split = "unsplit" if is_partly_split else ""
    taken_stems: set[str] = set()
    exported = []
    for image in images.iter_rows(named=True):
        boxes = boxes_by_image.get(image["name"], [])
        if image["set_aside"]:
            folder = SET_ASIDE
        else:
            folder = posixpath.join("images", image["supplied_split"] or folder_without_split)
        file_stem = _claim_unique_stem(stem(remove_tag(image["name"])), taken_stems)
        path = posixpath.join(folder, file_stem + suffix(image["name"]))
        if image["model_role"]:
            path = _tag_model_role(path, image, boxes)
        (out / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / image["name"], out / path)
        if not image["set_aside"]:
            exported.append(_ExportedImage(image, boxes, path))
    return exported


def _claim_unique_stem(wanted: str, taken: set[str]) -> str:
    """Return `wanted`, or a variant of it that is not in `taken`, and add it to `taken`."""
    name = wanted
    if fold(name) in taken:
        name = f"{wanted}_{len(taken)}"
    while fold(name) in taken:
        name += "_"
    taken.add(fold(name))
    return name


def _tag_model_role(path: str, image: Row, boxes: list[Row]) -> str:
    """Record in the file's name that a model chose or labelled the image. No format has a field for that."""
    model_labels = None
    if image["model_role"] == MODEL_LABELLED:
        model_labels = [(box["class"], _corners(box)) for box in boxes]
    return add_tag(path, model_labels, (image["width"], image["height"]), image["sha256"])


def _write_coco(dataset: Dataset, exported: list[_ExportedImage], out: Path) -> None:
    """Write `annotations.json` into `out`. Each image keeps its split, group, unit and slices as further keys."""
    images: list[Row] = []
    annotations: list[Row] = []
    slices = _supplied_slices(dataset)
    for image_id, (image, boxes, path) in enumerate(exported, 1):
        columns = {"split": image["supplied_split"], "group": image["group"], "unit": image["unit"]}
        columns |= {name: image[SLICE + name] for name in slices}
        record = {"id": image_id, "file_name": path, "width": image["width"], "height": image["height"]}
        images.append(record | {name: value for name, value in columns.items() if value})
        for box in boxes:
            ids = {"id": len(annotations) + 1, "image_id": image_id}
            annotations.append(ids | _coco_annotation(box, (image["width"], image["height"])))
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(dataset.info.classes, 1)]
    document = {"info": CONVERTED, "images": images, "categories": categories, "annotations": annotations}
    write_json(out / "annotations.json", document)


def _coco_annotation(box: Row, size_wh: tuple[int, int]) -> Row:
    """Return a box as a COCO annotation, without its own id and its image's. `size_wh` is the image's size."""
    x1, y1, x2, y2 = _corners(box)
    annotation = {
        "category_id": box["class_id"] + 1,
        "bbox": [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)],
        "area": (x2 - x1) * (y2 - y1),
        "iscrowd": int(box["crowd"]),
    }
    if box["mask"]:
        annotation["segmentation"] = orjson.loads(box["mask"])
        annotation["area"] = mask_area(box["mask"], size_wh)
    if box["area"]:
        annotation["area"] = box["area"]
    if box["difficult"]:
        annotation["attributes"] = {"difficult": True, "is_crowd": box["crowd"]}
    return annotation


def _write_yolo(dataset: Dataset, exported: list[_ExportedImage], out: Path) -> None:
    # Ultralytics takes a dataset as all polygons or all boxes.
    as_polygons = not dataset.boxes["mask"].has_nulls()
    for image, boxes, path in exported:
        size_wh = image["width"], image["height"]
        label_file = (out / "labels" / path.removeprefix("images/")).with_suffix(".txt")
        label_file.parent.mkdir(parents=True, exist_ok=True)
        label_file.write_text("".join(_yolo_row(box, size_wh, as_polygons) for box in boxes))
    supplied_splits = set(dataset.images["supplied_split"])
    folders = {split: f"images/{split}" for split in SPLITS if split in supplied_splits}
    YAML().dump(folders | {"names": dict(enumerate(dataset.info.classes))}, out / "data.yaml")


def _yolo_row(box: Row, size_wh: tuple[int, int], as_polygon: bool) -> str:
    """Return the class id, and then the polygon or the box's centre and size, in shares of the image's sides."""
    outlines = mask_to_polygons(box["mask"], size_wh) if as_polygon else []
    if outlines:
        pixels = join_polygons(outlines).ravel().tolist()
    else:
        x1, y1, x2, y2 = _corners(box)
        pixels = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
    shares = (min(1.0, max(0.0, value / size_wh[index % 2])) for index, value in enumerate(pixels))
    return f"{box['class_id']} {' '.join(f'{share:.8f}' for share in shares)}\n"


def _yolo_limitations(dataset: Dataset) -> list[str]:
    notes = []
    if not {"train", "val"} <= set(dataset.images["supplied_split"]):
        notes.append("data.yaml lacks train or val, because the data came without them.")
    masks = dataset.boxes["mask"].count()
    if 0 < masks < len(dataset.boxes):
        notes.append(f"Only {masks} of {len(dataset.boxes)} objects have masks, so all are written as boxes.")
    if crowds := dataset.boxes["crowd"].sum():
        notes.append(f"YOLO has no crowd flag, so {crowds} crowd boxes are written as ordinary ones.")
    lost_columns = _supplied_slices(dataset) + [name for name in ("group", "unit") if dataset.images[name].count()]
    if lost_columns:
        notes.append(f"YOLO has no place for {', '.join(lost_columns)}. COCO keeps them.")
    return notes


def _supplied_slices(dataset: Dataset) -> list[str]:
    """Return the slices that came with the data, which leaves out a difficulty that was derived from the boxes."""
    return [name for name in dataset.slices if not (name == "difficulty" and dataset.info.difficulty_is_derived)]


def _corners(box: Row) -> list[float]:
    return [box[corner] for corner in CORNERS]
