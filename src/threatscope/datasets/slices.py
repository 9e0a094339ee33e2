"""Turns images' attributes into the columns that splits and reports go by: group, unit and slices."""

from collections.abc import Mapping

import polars as pl

from threatscope.config.datasets import Ingest
from threatscope.config.names import attribute_name, fold
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.datasets.dataset import CORNERS, SLICE, Dataset, Finding
from threatscope.datasets.formats.labels import CONFLICT
from threatscope.datasets.ingestion.raw_dataset import RawDataset

DIFFICULTY = "difficulty"
SMALL = 0.005
COVERED = 0.3
DIFFICULTY_RULE = (
    f"An image is hard if a threat in it takes up under {SMALL:.1%} of it, "
    f"or has {COVERED:.0%} or more of its box inside another threat's."
)


def wanted_attributes(reading: RawDataset, settings: Ingest) -> dict[str, str]:
    """The attribute behind each column. Refuses a setting that names none."""
    known = sorted({name for entry in reading.entries.values() for name in entry.attributes})
    # A difficulty that differs between an image's boxes is theirs, not the image's.
    flagged = DIFFICULTY in known and all(
        entry.attributes.get(DIFFICULTY) != CONFLICT for entry in reading.entries.values()
    )
    slices = [DIFFICULTY] * flagged + reading.slices + settings.slices
    wanted = {"group": settings.group, "unit": settings.unit} | {SLICE + attribute_name(name): name for name in slices}
    for name in filter(None, wanted.values()):
        if attribute_name(name) not in known:
            raise ThreatscopeError(
                f"{reading.shown_as} has no column {name!r} to group or slice by. It has: {format_list(known)}. "
                "A side table (--table) or a pattern on the file name (--pattern) can supply one."
            )
    return {column: attribute_name(name) for column, name in wanted.items() if name}


def attribute_columns(reading: RawDataset, settings: Ingest) -> list[pl.Series]:
    """In the order of `reading.entries`. An image without its group is an error: it could leak."""
    columns = []
    for column, attribute in wanted_attributes(reading, settings).items():
        values = []
        for name, entry in reading.entries.items():
            value = entry.attributes.get(attribute)
            if value == CONFLICT or (column == "group" and not value and not entry.set_aside):
                problem = f"its rows disagree on its {attribute}" if value else f"it has no {attribute}"
                rule = "no-group" if column == "group" else "bad-label"
                reading.findings.append(Finding(rule, "error", reading.show(name), f"{problem}. Give it one.", name))
            values.append(fold(value) if value and value != CONFLICT else None)
        columns.append(pl.Series(column, values, pl.String))
    return columns


def slice_names(dataset: Dataset) -> list[str]:
    """Each slice that has an image, by a name such as `difficulty=hard`."""
    return [
        f"{name}={value}"
        for name in dataset.slices
        for value in dataset.images[SLICE + name].drop_nulls().unique().sort()
    ]


def select_slices(dataset: Dataset, wanted: Mapping[str, str], setting: str) -> Dataset:
    """The images that have all the `wanted` values. `setting` names where those were given, for an error."""
    for name, value in wanted.items():
        if name not in dataset.slices:
            raise ThreatscopeError(f"{setting} names {name!r}, but the slices are {format_list(dataset.slices)}.")
        values = dataset.images[SLICE + name].drop_nulls().unique().sort()
        if value not in values:
            raise ThreatscopeError(
                f"{setting} asks for {name} {value!r}, but the images to choose from have {format_list(values, 30)}."
            )
        dataset = dataset.where(pl.col(SLICE + name) == value)
    return dataset


def derived_difficulty(dataset: Dataset) -> pl.Expr:
    """`normal` or `hard`, by DIFFICULTY_RULE."""
    x1, y1, x2, y2 = map(pl.col, CORNERS)
    area = (x2 - x1) * (y2 - y1)
    boxes = dataset.threat_boxes.filter(crowd=False).select("image", *CORNERS).with_row_index()
    sized = boxes.join(dataset.images.select("width", "height", image="name"), "image")
    small = sized.filter(area < SMALL * pl.col("width").cast(pl.Float64) * pl.col("height"))

    def shared(low: str, high: str) -> pl.Expr:
        return (pl.min_horizontal(high, f"{high}_right") - pl.max_horizontal(low, f"{low}_right")).clip(0)

    pairs = boxes.lazy().join(boxes.lazy(), "image").filter(pl.col("index") != pl.col("index_right"))
    covered = pairs.filter(shared("x1", "x2") * shared("y1", "y2") >= COVERED * area).select("image").unique()
    hard = pl.concat([small["image"], covered.collect(engine="streaming")["image"]])
    is_hard = pl.col("name").is_in(hard.implode())
    return pl.when(is_hard).then(pl.lit("hard")).otherwise(pl.lit("normal")).alias(SLICE + DIFFICULTY)
