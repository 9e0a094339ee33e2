"""From a raw folder to tables and shards. Bad images and labels become findings; `validate` judges them."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from threatscope.config.datasets import Ingest
from threatscope.config.names import fold
from threatscope.core.errors import ImageError, ThreatscopeError, format_list
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import BOXES, IMAGES, Dataset, DatasetInfo, Finding, findings_table
from threatscope.datasets.ingestion.boxes import box_row, place_boxes
from threatscope.datasets.ingestion.model_labels import mark_model_labels
from threatscope.datasets.ingestion.raw_dataset import RawDataset, read_folder
from threatscope.datasets.ingestion.superseding import newest_labels
from threatscope.datasets.sample.marker import MARKER
from threatscope.datasets.slices import DIFFICULTY, attribute_columns, derived_difficulty, wanted_attributes
from threatscope.datasets.splitting.duplicates.dedup import find_duplicates
from threatscope.datasets.storage import ShardWriter
from threatscope.io.images import THUMBNAIL, ImageInfo, inspect, read_image_file


def ingest(root: Path, settings: Ingest, shown_as: str, pixels: Path | None = None) -> Dataset:
    """With `pixels`, every readable image is also stored there, whatever its labels."""
    reading = read_folder(root, settings, shown_as)
    about = dataset_info(reading, settings)
    wanted_attributes(reading, settings)  # A wrong name is refused before the slow part.
    images, boxes = _read_images(reading, settings, about, pixels)
    images = images.with_columns(attribute_columns(reading, settings))
    dataset = Dataset(about, images, boxes, findings_table(reading.findings))
    dataset = newest_labels(mark_model_labels(dataset, reading, settings), reading)
    if DIFFICULTY in dataset.slices:
        return dataset
    images = dataset.images.with_columns(derived_difficulty(dataset))
    return replace(dataset, info=about.model_copy(update={"difficulty_is_derived": True}), images=images)


def dataset_info(reading: RawDataset, settings: Ingest) -> DatasetInfo:
    classes = settings.classes or reading.classes
    spelt = {fold(name): name for name in classes}
    if unknown := [name for name in settings.context if fold(name) not in spelt]:
        raise ThreatscopeError(f"context names {format_list(unknown)}, but the classes are {format_list(classes, 30)}.")
    return DatasetInfo(
        classes=classes,
        context=[spelt[fold(name)] for name in settings.context],
        read_as=list(dict.fromkeys(reading.formats)),
        shown_as=reading.shown_as,
        synthetic=MARKER in reading.files,
    )


def _read_images(
    reading: RawDataset, settings: Ingest, about: DatasetInfo, pixels: Path | None
) -> tuple[pl.DataFrame, pl.DataFrame]:
    def read(name: str) -> tuple[bytes, str, ImageInfo] | ImageError:
        try:
            encoded = read_image_file(reading.root / name)
            return encoded, hashlib.sha256(encoded).hexdigest(), inspect(encoded)
        except ImageError as error:
            return error

    names = list(reading.entries)
    ids = {name: class_id for class_id, name in enumerate(about.classes)}
    writer = ShardWriter(pixels) if pixels else None
    thumbnails = np.zeros((len(names), THUMBNAIL, THUMBNAIL), np.uint8)
    images: list[tuple[Any, ...]] = []
    boxes, whites, unpadded = [], {}, {}
    for place, result in enumerate(map_in_threads(read, names, "Reading images")):
        name, entry = names[place], reading.entries[names[place]]
        if isinstance(result, ImageError):
            message = f"{result}. Replace it, or set it aside."
            # An image that is out of use already must not stop the run.
            reading.findings.append(
                Finding("corrupt-image", "warning" if entry.set_aside else "error", reading.show(name), message, name)
            )
            images.append((name, None, None, None, entry.split, entry.set_aside))
            continue
        encoded, sha256, facts = result
        if writer:
            writer.add(sha256, encoded)
        thumbnails[place] = facts.thumbnail
        if facts.unpadded is not None:
            unpadded[place] = facts.unpadded
        if facts.white:
            whites[name] = facts.white
        for box in place_boxes(name, entry, facts, about.context, reading):
            boxes.append(box_row(name, box, ids.get(box.name)))
        images.append((name, sha256, facts.width, facts.height, entry.split, entry.set_aside))
    window = settings.window or _window(whites, reading)
    if writer:
        writer.finish(window)

    known = ["name", "sha256", "width", "height", "supplied_split", "set_aside"]
    table = pl.DataFrame(images, {column: IMAGES[column] for column in known}, orient="row")
    table, findings = find_duplicates(table, thumbnails, unpadded, bool(settings.group), reading.shown_as)
    reading.findings += findings
    return pl.concat([IMAGES.to_frame(), table], how="diagonal"), pl.DataFrame(boxes, BOXES, orient="row")


def _window(whites: dict[str, float], reading: RawDataset) -> list[float] | None:
    """The bit depth that holds nine in ten of the deep images, so that a stray one does not darken the rest."""
    if not whites:
        return None
    white = float(np.quantile(list(whites.values()), 0.9, method="inverted_cdf"))
    message = f"its values pass {white:g}, the dataset's white, and are clipped. If that is wrong, set ingest.window."
    reading.findings += [
        Finding("over-window", "warning", reading.show(name), message, name)
        for name, own in whites.items()
        if own > white
    ]
    return [0.0, white]
