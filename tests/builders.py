"""Small datasets for tests, on disk and in memory."""

import hashlib
import io
import json

import numpy as np
import polars as pl
from PIL import Image

from threatscope.config.datasets import Ingest
from threatscope.config.parts import Part
from threatscope.datasets.dataset import BOXES, IMAGES, SLICE, Dataset, DatasetInfo, findings_table
from threatscope.datasets.ingestion.ingest import ingest
from threatscope.evaluation.predictions import PREDICTIONS

WIDTH, HEIGHT = 100, 80


def picture(seed, size=(WIDTH, HEIGHT)):
    """Return a smooth random image. Different seeds give pictures that are no duplicates."""
    cells = np.random.default_rng(seed).integers(0, 256, (8, 10, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write(root, files):
    """Write files under `root`, by name. A content is text, bytes, JSON, or a number: the seed of a picture."""
    for name, content in files.items():
        if isinstance(content, int):
            content = encoded(picture(content), "PNG" if name.lower().endswith(".png") else "JPEG")
        elif isinstance(content, dict | list):
            content = json.dumps(content)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def read(root, files=None, **settings):
    """Write the files, and ingest the folder with the given settings."""
    return ingest(write(root, files or {}), Ingest(**settings), "raw")


def boxes_of(dataset):
    """Return the dataset's boxes as sorted (image, class, x1, y1, x2, y2)."""
    return sorted(
        (image, name, *(round(value, 2) for value in box))
        for image, name, *box in dataset.boxes.select("image", "class", "x1", "y1", "x2", "y2").rows()
    )


def column(dataset, name):
    """Return one column of the images, by each image's name."""
    return dict(dataset.images.select("name", name).rows())


def rules(dataset, severity=None):
    """Return the sorted names of the rules that have findings."""
    return sorted({finding.rule for finding in dataset.list_findings(severity)})


def voc(*objects, size=(WIDTH, HEIGHT), extra=""):
    """Return a Pascal VOC file for objects given as (class, x1, y1, x2, y2)."""
    elements = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, x1, y1, x2, y2 in objects
    )
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{elements}{extra}</annotation>"


def in_memory(images, boxes=(), classes=("gun",), context=()):
    """Return a dataset that has no files.

    `images` are dicts with at least a name. `boxes` are (image, class, x1, y1, x2, y2), and perhaps a crowd flag.
    """
    rows = []
    for image in images:
        sha256 = hashlib.sha256(image.get("content", image["name"]).encode()).hexdigest()
        rows.append(
            {"sha256": sha256, "copies": sha256[:16], "width": 1000, "height": 1000, SLICE + "difficulty": "normal"}
            | image
        )
    table = pl.DataFrame(rows, IMAGES | {SLICE + "difficulty": pl.String})
    labels = [
        (image, name, classes.index(name), *box[:4], box[4:] == [True], None, "labels", None, None, False)
        for image, name, *box in boxes
    ]
    info = DatasetInfo(classes=list(classes), context=list(context), shown_as="raw")
    return Dataset(info, table, pl.DataFrame(labels, BOXES, orient="row"), findings_table([]))


def predicted(rows):
    """Return a table of predictions from rows of (image, class, score, x1, y1, x2, y2)."""
    return pl.DataFrame([(*row, None) for row in rows], PREDICTIONS, orient="row")


def own_part(root, path, files=None, key="some.key", **arguments):
    """Write the files, and return the part that `path` names among them, as if params.yaml had named it."""
    return Part(path=path, arguments=arguments).locate(write(root, files or {}), key)
