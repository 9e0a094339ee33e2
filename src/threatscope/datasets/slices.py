"""Makes the columns `group`, `unit` and the slices from the attributes that came with the images.

A group, such as a person, stays in one split. A unit, such as a bag, gets one decision. A slice is a subset, such as
`difficulty=hard`, whose results are reported by themselves.
"""

from collections.abc import Mapping

import polars as pl

from threatscope.config.datasets import Ingest
from threatscope.config.names import attribute_name, fold
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.datasets.dataset import CORNERS, SLICE, Dataset, Finding
from threatscope.datasets.formats.labels import CONFLICT
from threatscope.datasets.ingestion.raw_dataset import RawDataset

DIFFICULTY = "difficulty"
SMALL_AREA_SHARE = 0.005
COVERED_SHARE = 0.3
DIFFICULTY_RULE = (
    f"An image is hard if a threat in it takes up under {SMALL_AREA_SHARE:.1%} of it, "
    f"or has {COVERED_SHARE:.0%} or more of its box inside another threat's."
)


def wanted_attributes(raw: RawDataset, settings: Ingest) -> dict[str, str]:
    """Return a map from each column to make (`group`, `unit`, `slice:...`) to the attribute that fills it.

    Raises ThreatscopeError if the settings name an attribute that no image has.
    """
    known: set[str] = set()
    for entry in raw.entries.values():
        known.update(entry.attributes)
    slices = raw.slices + settings.slices
    # A difficulty that differs between an image's boxes describes those boxes, and not the image.
    if DIFFICULTY in known and all(entry.attributes.get(DIFFICULTY) != CONFLICT for entry in raw.entries.values()):
        slices.insert(0, DIFFICULTY)
    wanted = {"group": settings.group, "unit": settings.unit} | {SLICE + attribute_name(name): name for name in slices}
    for name in filter(None, wanted.values()):
        if attribute_name(name) not in known:
            raise ThreatscopeError(
                f"{raw.shown_as} has no column {name!r} to group or slice by. It has: {format_list(sorted(known))}. "
                "A side table (--table) or a pattern on the file name (--pattern) can supply one."
            )
    return {column: attribute_name(name) for column, name in wanted.items() if name}


def attribute_columns(raw: RawDataset, settings: Ingest) -> list[pl.Series]:
    """Return the group, unit and slice columns, with rows in the order of `raw.entries`.

    Adds an error to `raw.findings` for conflicting values, and for an image without its group, which could leak.
    """
    columns = []
    for column, attribute in wanted_attributes(raw, settings).items():
        values = []
        for name, entry in raw.entries.items():
            value = entry.attributes.get(attribute)
            if value == CONFLICT or (column == "group" and not value and not entry.set_aside):
                problem = f"its rows disagree on its {attribute}" if value else f"it has no {attribute}"
                rule = "no-group" if column == "group" else "bad-label"
                raw.findings.append(Finding(rule, "error", raw.show(name), f"{problem}. Give it one.", name))
            values.append(fold(value) if value and value != CONFLICT else None)
        columns.append(pl.Series(column, values, pl.String))
    for column, by_image in raw.header_ties.items():
        columns.append(pl.Series(column, [by_image.get(name) or None for name in raw.entries], pl.String))
    return columns


def slice_names(dataset: Dataset) -> list[str]:
    """Return the name of each slice that has an image, such as `difficulty=hard`."""
    return [
        f"{name}={value}"
        for name in dataset.slices
        for value in dataset.images[SLICE + name].drop_nulls().unique().sort()
    ]


def select_slices(dataset: Dataset, wanted: Mapping[str, str], setting: str) -> Dataset:
    """Return the images whose slice columns have all the `wanted` values.

    Raises ThreatscopeError, naming `setting`, for a column or a value that the dataset lacks.
    """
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
    """Return an expression on `images` for the difficulty slice: `normal` or `hard`, by DIFFICULTY_RULE."""
    x1, y1, x2, y2 = map(pl.col, CORNERS)
    area = (x2 - x1) * (y2 - y1)
    boxes = dataset.threat_boxes.filter(crowd=False).select("image", *CORNERS).with_row_index()
    sized = boxes.join(dataset.images.select("width", "height", image="name"), "image")
    small = sized.filter(area < SMALL_AREA_SHARE * pl.col("width").cast(pl.Float64) * pl.col("height"))

    def overlap(low: str, high: str) -> pl.Expr:
        return (pl.min_horizontal(high, f"{high}_right") - pl.max_horizontal(low, f"{low}_right")).clip(0)

    pairs = boxes.lazy().join(boxes.lazy(), "image").filter(pl.col("index") != pl.col("index_right"))
    covered = pairs.filter(overlap("x1", "x2") * overlap("y1", "y2") >= COVERED_SHARE * area).select("image").unique()
    hard = pl.concat([small["image"], covered.collect(engine="streaming")["image"]])
    is_hard = pl.col("name").is_in(hard.implode())
    return pl.when(is_hard).then(pl.lit("hard")).otherwise(pl.lit("normal")).alias(SLICE + DIFFICULTY)
