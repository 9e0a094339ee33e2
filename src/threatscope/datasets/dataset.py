"""A dataset in memory and on disk: a table of images, a table of boxes and a table of findings.

The pixels are kept apart, in the shards of `storage.py`.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

import polars as pl

from threatscope.core.errors import ThreatscopeError, refuse_newer
from threatscope.core.files import read_json, write_json
from threatscope.core.settings import Section

FORMAT = 1
SPLITS = ("train", "val", "test")
CORNERS = ["x1", "y1", "x2", "y2"]
SLICE = "slice:"  # The prefix of the columns of `images` that are slices.
# The values of the column `model_role`.
MODEL_CHOSEN = "chosen"  # A model picked the image, and a person changed or confirmed its labels.
MODEL_LABELLED = "labelled"  # The labels are still the model's.

IMAGES = pl.Schema(
    {
        "name": pl.String,  # The path inside the raw folder.
        "sha256": pl.String,
        "width": pl.Int32,
        "height": pl.Int32,
        "supplied_split": pl.String,
        "group": pl.String,  # Images of one person or recording.
        "unit": pl.String,  # Images that get one decision, such as the views of a bag.
        "fingerprint": pl.String,  # A perceptual hash, which survives saving the file again. Null for a blank image.
        "copies": pl.String,  # Shared by an image and its duplicates.
        "framing": pl.String,  # Shared by the duplicates that are not mirrored, turned or cropped against each other.
        "sequence": pl.String,  # Shared by consecutive frames of a video. Null for any other image.
        "model_role": pl.String,  # Null unless a model chose or labelled the image.
        "set_aside": pl.String,  # The rule that took the image out of use.
        "split": pl.String,
        "cluster": pl.Int32,  # Shared by images that a duplicate, sequence, group or unit ties together.
        "uses": pl.Int32,  # How often an epoch shows the image.
    }
)
BOXES = pl.Schema(
    {
        "image": pl.String,
        "class": pl.String,
        "class_id": pl.Int32,
        **dict.fromkeys(CORNERS, pl.Float64),  # Pixels in the upright image.
        "crowd": pl.Boolean,
        "mask": pl.String,  # COCO's `segmentation`, as JSON.
        "file": pl.String,
        "line": pl.Int32,
        "area": pl.Float64,  # In pixels, where the labels state it, as COCO's do. It may be a mask's.
        "difficult": pl.Boolean,  # Marked so by whoever labelled it, as in Pascal VOC.
    }
)

Severity = Literal["error", "warning", "info"]  # `info` is a harmless flaw that was mended.


class Finding(NamedTuple):
    """A problem in the data: the rule that it breaks, where it is, and what the user should do."""

    rule: str
    severity: Severity
    file: str
    message: str
    image: str | None = None  # The image that goes out of use if the user sets this finding aside.
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


FINDINGS = pl.Schema({**dict.fromkeys(Finding._fields, pl.String), "line": pl.Int32})
TABLES = {"images": IMAGES, "boxes": BOXES, "findings": FINDINGS}


def with_all_columns(table: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Return the table with the schema's columns first. Columns that the table lacks are null.

    This is how a table that was stored before a column existed still opens.
    """
    return pl.concat([schema.to_frame(), table], how="diagonal")


def findings_table(findings: Iterable[Finding]) -> pl.DataFrame:
    """Return the findings as a table with the schema FINDINGS."""
    return pl.DataFrame([tuple(finding) for finding in findings], FINDINGS, orient="row")


class DatasetInfo(Section):
    """What holds for a dataset as a whole. It is stored as `dataset.json`."""

    format: int = FORMAT
    classes: list[str]  # In the order of their ids.
    context: list[str] = []  # The classes that are labelled but are no threat, such as a person.
    read_as: list[str] = []  # The label formats of the deliveries.
    shown_as: str = ""  # The raw folder, as messages name it.
    synthetic: bool = False
    difficulty_is_derived: bool = False

    @property
    def threats(self) -> list[str]:
        """The classes that are not context, in the order of their ids."""
        return [name for name in self.classes if name not in self.context]


@dataclass(frozen=True)
class Dataset:
    """Labelled images, as tables with the schemas IMAGES, BOXES and FINDINGS.

    A dataset is never changed in place: each method returns a new one. An image that cannot be used stays in `images`,
    with the reason in its `set_aside` column.
    """

    info: DatasetInfo
    images: pl.DataFrame
    boxes: pl.DataFrame
    findings: pl.DataFrame

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the dataset that `save` wrote to `folder`."""
        if not (folder / "dataset.json").is_file():
            raise ThreatscopeError(f"{folder} holds no dataset. Run `dvc repro`, or `dvc pull`.")
        info = read_json(folder / "dataset.json")
        refuse_newer(folder, info["format"], FORMAT)
        tables = {
            name: with_all_columns(pl.read_parquet(folder / f"{name}.parquet", glob=False), schema)
            for name, schema in TABLES.items()
        }
        return cls(DatasetInfo.parse(info, folder), **tables)

    def save(self, folder: Path) -> None:
        """Write `dataset.json` and a Parquet file for each table to `folder`."""
        write_json(folder / "dataset.json", self.info.model_dump())
        for name in TABLES:
            # One chunk, so that equal tables give equal bytes however they were computed.
            getattr(self, name).rechunk().write_parquet(folder / f"{name}.parquet")

    @property
    def slices(self) -> list[str]:
        """The names of the attributes by which results are broken down, such as `difficulty`."""
        return [column.removeprefix(SLICE) for column in self.images.columns if column.startswith(SLICE)]

    @property
    def threat_boxes(self) -> pl.DataFrame:
        """The rows of `boxes` whose class is not context."""
        return self.boxes.filter(~pl.col("class").is_in(self.info.context))

    def has_threat(self) -> pl.Expr:
        """Return an expression on `images` that is true for each image with a threat's box."""
        return pl.col("name").is_in(self.threat_boxes["image"].implode())

    def where(self, *conditions: pl.Expr) -> Self:
        """Return the images that meet all the conditions, with their boxes. All findings are kept."""
        images = self.images.filter(*conditions)
        boxes = self.boxes.filter(pl.col("image").is_in(images["name"].implode()))
        return replace(self, images=images, boxes=boxes)

    def in_use(self) -> Self:
        """Return the images that are not set aside."""
        return self.where(pl.col("set_aside").is_null())

    def in_split(self, split: str) -> Self:
        """Return the images of `train`, `val` or `test`, without those that sampling left out."""
        return self.where(pl.col("split") == split, pl.col("uses") > 0)

    def with_findings(self, findings: Iterable[Finding]) -> Self:
        """Return the dataset with these findings added after those that it has."""
        return replace(self, findings=pl.concat([self.findings, findings_table(findings)]))

    def with_set_aside(self, reasons: dict[str, str]) -> Self:
        """Return the dataset with some images taken out of use.

        `reasons` maps an image's name to a rule. An image that is set aside already keeps its earlier reason.
        """
        reason = pl.col("name").replace_strict(reasons, default=None, return_dtype=pl.String)
        return replace(self, images=self.images.with_columns(pl.col("set_aside").fill_null(reason)))

    def list_findings(self, severity: Severity | None = None) -> list[Finding]:
        """Return the findings of one severity, or all of them, in the order in which they were made."""
        rows = self.findings.filter(severity=severity) if severity else self.findings
        return [Finding(*row) for row in rows.iter_rows()]

    def digest(self) -> str:
        """Return a SHA-256 of the pixels, labels and splits. File names and class ids do not affect it."""
        images = self.images.select("name", "sha256", "split", "uses")
        boxes = images.join(self.boxes, left_on="name", right_on="image", how="left")
        rows = boxes.select("sha256", "split", "uses", "class", pl.col(CORNERS).round(2), "crowd", "mask")
        text = rows.sort(rows.columns).write_csv(float_precision=2) + ",".join(sorted(self.info.context))
        return hashlib.sha256(text.encode()).hexdigest()
