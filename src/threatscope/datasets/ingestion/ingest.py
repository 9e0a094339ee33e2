"""Turns a raw folder into a dataset's tables and shards.

A bad image or label does not stop the work. It becomes a finding, and `validate` decides what follows.
"""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from threatscope.config.datasets import Ingest
from threatscope.config.names import fold
from threatscope.core.errors import ImageError, ThreatscopeError, format_list
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import (
    BOXES,
    IMAGES,
    Dataset,
    DatasetInfo,
    Finding,
    Severity,
    findings_table,
    with_all_columns,
)
from threatscope.datasets.ingestion.boxes import box_row, place_boxes
from threatscope.datasets.ingestion.model_labels import mark_model_labels
from threatscope.datasets.ingestion.raw_dataset import RawDataset, read_folder
from threatscope.datasets.ingestion.superseding import keep_best_labels
from threatscope.datasets.sample.marker import MARKER
from threatscope.datasets.slices import DIFFICULTY, attribute_columns, derived_difficulty, wanted_attributes
from threatscope.datasets.splitting.duplicates.dedup import find_duplicates
from threatscope.datasets.storage import ShardWriter
from threatscope.io.images import THUMBNAIL, ImageInfo, inspect, read_image_file

_WINDOW_QUANTILE = 0.9  # The dataset's white is high enough for this share of its images of over 8 bits.


class _ImageFile(NamedTuple):
    content: bytes
    sha256: str
    info: ImageInfo


def ingest(root: Path, settings: Ingest, shown_as: str, pixels: Path | None = None) -> Dataset:
    """Read the labels and images in the folder `root`, find the duplicates, and return the dataset.

    `shown_as` is the folder's name in messages. If `pixels` is given, every readable image is also stored in shards
    in that folder, whatever its labels.
    """
    raw = read_folder(root, settings, shown_as)
    info = dataset_info(raw, settings)
    wanted_attributes(raw, settings)  # A wrong name is refused before the slow part.
    images, boxes = _read_images(raw, settings, info, pixels)
    images = images.with_columns(attribute_columns(raw, settings))
    dataset = Dataset(info, images, boxes, findings_table(raw.findings))
    dataset = mark_model_labels(dataset, raw, settings)
    dataset = keep_best_labels(dataset, raw)
    if DIFFICULTY in dataset.slices:
        return dataset
    images = dataset.images.with_columns(derived_difficulty(dataset))
    return replace(dataset, info=info.model_copy(update={"difficulty_is_derived": True}), images=images)


def dataset_info(raw: RawDataset, settings: Ingest) -> DatasetInfo:
    """Return the dataset's classes, context and formats. Raises ThreatscopeError for context that is no class."""
    classes = settings.classes or raw.classes
    spellings = {fold(name): name for name in classes}
    unknown = [name for name in settings.context if fold(name) not in spellings]
    if unknown:
        raise ThreatscopeError(f"context names {format_list(unknown)}, but the classes are {format_list(classes, 30)}.")
    return DatasetInfo(
        classes=classes,
        context=[spellings[fold(name)] for name in settings.context],
        read_as=list(dict.fromkeys(raw.formats)),
        shown_as=raw.shown_as,
        synthetic=MARKER in raw.files,
    )


def _read_images(
    raw: RawDataset, settings: Ingest, info: DatasetInfo, pixels: Path | None
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Decode every image once, and return the tables of images and of boxes. Adds to `raw.findings`."""
    names = list(raw.entries)
    class_ids = {name: class_id for class_id, name in enumerate(info.classes)}
    writer = ShardWriter(pixels) if pixels else None
    thumbnails = np.zeros((len(names), THUMBNAIL, THUMBNAIL), np.uint8)
    unpadded_thumbnails = {}
    white_levels = {}
    image_rows: list[tuple[Any, ...]] = []
    box_rows = []
    files = map_in_threads(lambda name: _read_image(raw.root / name), names, "Reading images")
    for row, file in enumerate(files):
        name = names[row]
        entry = raw.entries[name]
        if isinstance(file, ImageError):
            # An image that is out of use already must not stop the run.
            severity: Severity = "warning" if entry.set_aside else "error"
            message = f"{file}. Replace it, or set it aside."
            raw.findings.append(Finding("corrupt-image", severity, raw.show(name), message, name))
            image_rows.append((name, None, None, None, entry.split, entry.set_aside))
            continue
        if writer:
            writer.add(file.sha256, file.content)
        thumbnails[row] = file.info.thumbnail
        if file.info.unpadded is not None:
            unpadded_thumbnails[row] = file.info.unpadded
        if file.info.white:
            white_levels[name] = file.info.white
        for box in place_boxes(name, entry, file.info, info.context, raw):
            box_rows.append(box_row(name, box, class_ids.get(box.name)))
        image_rows.append((name, file.sha256, file.info.width, file.info.height, entry.split, entry.set_aside))
    window = settings.window or _choose_window(white_levels, raw)
    if writer:
        writer.finish(window)

    columns = ["name", "sha256", "width", "height", "supplied_split", "set_aside"]
    images = pl.DataFrame(image_rows, {column: IMAGES[column] for column in columns}, orient="row")
    images, findings = find_duplicates(images, thumbnails, unpadded_thumbnails, bool(settings.group), raw.shown_as)
    raw.findings += findings
    return with_all_columns(images, IMAGES), pl.DataFrame(box_rows, BOXES, orient="row")


def _read_image(path: Path) -> _ImageFile | ImageError:
    """Read and decode one file. An error is returned and not raised, so that the other images are still read."""
    try:
        content = read_image_file(path)
        return _ImageFile(content, hashlib.sha256(content).hexdigest(), inspect(content))
    except ImageError as error:
        return error


def _choose_window(white_levels: dict[str, float], raw: RawDataset) -> list[float] | None:
    """Return the black and white levels for the images of over 8 bits, or None if there are no such images.

    A few images with a greater bit depth are clipped, with a warning, so that they do not darken the rest.
    """
    if not white_levels:
        return None
    white = float(np.quantile(list(white_levels.values()), _WINDOW_QUANTILE, method="inverted_cdf"))
    message = f"its values pass {white:g}, the dataset's white, and are clipped. If that is wrong, set ingest.window."
    for name, level in white_levels.items():
        if level > white:
            raw.findings.append(Finding("over-window", "warning", raw.show(name), message, name))
    return [0.0, white]
