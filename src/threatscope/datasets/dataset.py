"""A dataset in memory and on disk: tables of images, boxes and findings. Pixels are in `shards`."""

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
# The values of `model_role`. The labels of an image that a model only chose were changed or confirmed by a person.
MODEL_CHOSEN, MODEL_LABELLED = "chosen", "labelled"

IMAGES = pl.Schema(
    {
        "name": pl.String,  # The path inside the raw folder.
        "sha256": pl.String,
        "width": pl.Int32,
        "height": pl.Int32,
        "supplied_split": pl.String,
        "group": pl.String,  # Images of one person or recording.
        "unit": pl.String,  # Images that get one decision, such as the views of a bag.
        "fingerprint": pl.String,  # Knows the picture again when its file is saved anew. Null for a blank one.
        "copies": pl.String,  # Shared by an image and its copies.
        "framing": pl.String,  # Shared by the copies that are not mirrored, turned or cropped against each other.
        "sequence": pl.String,  # Shared by consecutive frames of a video. Null for any other image.
        "model_role": pl.String,  # Null unless a model chose or labelled the image.
        "set_aside": pl.String,  # The rule that took the image out of use.
        "split": pl.String,
        "cluster": pl.Int32,  # Shared by images that a copy, sequence, group or unit ties together.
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

Severity = Literal["error", "warning", "info"]  # Info: a harmless blemish, mended.


class Finding(NamedTuple):
    rule: str
    severity: Severity
    file: str
    message: str
    image: str | None = None  # What setting the finding aside takes out of use.
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


FINDINGS = pl.Schema({**dict.fromkeys(Finding._fields, pl.String), "line": pl.Int32})
TABLES = {"images": IMAGES, "boxes": BOXES, "findings": FINDINGS}


def with_all_columns(table: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """The table with the schema's columns first. One that it lacks, such as one added since it was stored, is null."""
    return pl.concat([schema.to_frame(), table], how="diagonal")


def findings_table(findings: Iterable[Finding]) -> pl.DataFrame:
    return pl.DataFrame([tuple(finding) for finding in findings], FINDINGS, orient="row")


class DatasetInfo(Section):
    format: int = FORMAT
    classes: list[str]
    context: list[str] = []
    read_as: list[str] = []
    shown_as: str = ""  # The raw folder, as messages name it.
    synthetic: bool = False
    difficulty_is_derived: bool = False

    @property
    def threats(self) -> list[str]:
        return [name for name in self.classes if name not in self.context]


@dataclass(frozen=True)
class Dataset:
    info: DatasetInfo
    images: pl.DataFrame
    boxes: pl.DataFrame
    findings: pl.DataFrame

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / "dataset.json").is_file():
            raise ThreatscopeError(f"{folder} holds no dataset. Run `dvc repro`, or `dvc pull`.")
        about = read_json(folder / "dataset.json")
        refuse_newer(folder, about["format"], FORMAT)
        tables = {
            name: with_all_columns(pl.read_parquet(folder / f"{name}.parquet", glob=False), schema)
            for name, schema in TABLES.items()
        }
        return cls(DatasetInfo.parse(about, folder), **tables)

    def save(self, folder: Path) -> None:
        write_json(folder / "dataset.json", self.info.model_dump())
        for name in TABLES:
            # One chunk, so that equal tables give equal bytes however they were computed.
            getattr(self, name).rechunk().write_parquet(folder / f"{name}.parquet")

    @property
    def slices(self) -> list[str]:
        return [column.removeprefix(SLICE) for column in self.images.columns if column.startswith(SLICE)]

    @property
    def threat_boxes(self) -> pl.DataFrame:
        return self.boxes.filter(~pl.col("class").is_in(self.info.context))

    def has_threat(self) -> pl.Expr:
        return pl.col("name").is_in(self.threat_boxes["image"].implode())

    def where(self, *conditions: pl.Expr) -> Self:
        images = self.images.filter(*conditions)
        boxes = self.boxes.filter(pl.col("image").is_in(images["name"].implode()))
        return replace(self, images=images, boxes=boxes)

    def in_use(self) -> Self:
        return self.where(pl.col("set_aside").is_null())

    def in_split(self, split: str) -> Self:
        return self.where(pl.col("split") == split, pl.col("uses") > 0)

    def with_findings(self, findings: Iterable[Finding]) -> Self:
        return replace(self, findings=pl.concat([self.findings, findings_table(findings)]))

    def with_set_aside(self, reasons: dict[str, str]) -> Self:
        """Take images out of use. `reasons` maps an image's name to a rule; an earlier reason stands."""
        reason = pl.col("name").replace_strict(reasons, default=None, return_dtype=pl.String)
        return replace(self, images=self.images.with_columns(pl.col("set_aside").fill_null(reason)))

    def list_findings(self, severity: Severity | None = None) -> list[Finding]:
        rows = self.findings.filter(severity=severity) if severity else self.findings
        return [Finding(*row) for row in rows.iter_rows()]

    def digest(self) -> str:
        """A hash of the pixels and labels, whatever the files are called and the classes are numbered."""
        images = self.images.select("name", "sha256", "split", "uses")
        boxes = images.join(self.boxes, left_on="name", right_on="image", how="left")
        rows = boxes.select("sha256", "split", "uses", "class", pl.col(CORNERS).round(2), "crowd", "mask")
        text = rows.sort(rows.columns).write_csv(float_precision=2) + ",".join(sorted(self.info.context))
        return hashlib.sha256(text.encode()).hexdigest()
