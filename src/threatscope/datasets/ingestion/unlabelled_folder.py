"""Reads a folder of unlabelled images in place, and keeps those that are safe to learn from.

The steps pass on a table with a row for each file. A row's `rule` and `why` are null while the file is in use.
"""

import hashlib
import heapq
import re
from pathlib import Path

import polars as pl

from threatscope.config.datasets import Ingest
from threatscope.config.names import attribute_name, fold
from threatscope.core.errors import ImageError, ThreatscopeError, format_list
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import IMAGES, Dataset
from threatscope.datasets.formats import sheets
from threatscope.datasets.formats.file_tree import FileTree, list_files
from threatscope.datasets.formats.labels import CONFLICT, Labels
from threatscope.datasets.formats.masks import find_masks
from threatscope.datasets.ingestion import dicos_headers
from threatscope.datasets.ingestion.raw_dataset import add_attributes_from_names
from threatscope.datasets.splitting.duplicates.fingerprint import fingerprints
from threatscope.datasets.splitting.unlabelled_leaks import Thumbnails, find_leaks, thumbnails_of
from threatscope.datasets.storage import FilesInPlace, Shards
from threatscope.datasets.unlabelled import LEFT_OUT, UnlabelledImages
from threatscope.io.images import ImageInfo, inspect, read_image_file

MOST_IMAGES = 50_000  # Of a larger folder, a sample of this size is read.
NOT_AN_IMAGE = "not-an-image"
NOT_SAMPLED = "not-sampled"

_COLUMNS = ["name", "sha256", "width", "height", "group", "unit", "fingerprint"]
# What people and spreadsheets write for a group that nobody knows.
_UNKNOWN = {"-", "--", "?", "#n/a", "n/a", "na", "nan", "none", "null", "unknown"}
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")
_IN_USE = pl.col("rule").is_null()


def read_unlabelled(
    folder: Path,
    shown_as: str,
    settings: Ingest,
    dataset: Dataset,
    shards: Shards,
    ledger: pl.DataFrame,
    most_images: int = MOST_IMAGES,
) -> UnlabelledImages:
    """Return the images in `folder` that a model of `dataset` may learn from, and a table of all other files.

    `shown_as` is the folder's name in messages. `settings`, `shards` and `ledger` are the dataset's, and `dataset` must
    have all its splits. Raises ThreatscopeError if the images' groups cannot be told, or if no image is left.
    """
    tree = FileTree(folder, list_files(folder), shown_as)
    _check_folder(tree)
    files = _list_with_groups(tree, settings)
    for tie in ("group", "unit"):
        files = files.with_columns(_spelt_like(files[tie], pl.concat([dataset.images[tie], ledger[tie]])))
    files = _sample(files, most_images)
    files, thumbnails = _read_images(files, folder)
    files = _leave_out(files, pl.col("fingerprint").is_null(), "blank", "it shows nothing")

    read = files.drop_nulls("sha256")
    if shards.wiener:  # The dataset's images are compared as they are stored, so these are filtered too.
        thumbnails = thumbnails_of(read["sha256"], _in_place(read, folder, shards))
    leaks = find_leaks(read, thumbnails, dataset, shards, ledger)
    files = files.update(leaks, on="name")
    is_repeat = ~pl.when(_IN_USE).then("sha256").is_first_distinct()
    first_name = pl.col("name").filter(_IN_USE).first().over("sha256")
    files = _leave_out(files, is_repeat, "repeated", pl.lit("it is the same file as ") + first_name)

    images = files.filter(_IN_USE).select(_COLUMNS).sort("sha256")
    left_out = _left_out_table(files, tree, most_images)
    if images.is_empty():
        raise ThreatscopeError(
            f"No image in {shown_as} can be learnt from. Left out: {describe_left_out(left_out)}. "
            "Give train.unlabelled a folder of other images than the dataset's."
        )
    return UnlabelledImages(images, _in_place(images, folder, shards), left_out)


def describe_left_out(left_out: pl.DataFrame) -> str:
    """Return how many files each rule has left out, such as `3 (leak), 1 (corrupt-image)`."""
    counts = left_out.group_by("rule").agg(pl.col("files").sum()).sort("files", "rule", descending=[True, False])
    return format_list(f"{count:,} ({rule})" for rule, count in counts.rows())


def _check_folder(tree: FileTree) -> None:
    if not tree.images:
        raise ThreatscopeError(f"{tree.shown_as} holds no images. Correct train.unlabelled.")
    root = tree.root.resolve()
    for name in sorted(folder.removeprefix("/") for folder in tree.folders):
        if (root / name).resolve() != root / name:
            raise ThreatscopeError(
                f"{tree.show(name)} is reached by a link to a folder, in which DVC would see no change. "
                "Link the files themselves, or give train.unlabelled the real folder."
            )


def _leave_out(files: pl.DataFrame, condition: pl.Expr, rule: str, why: str | pl.Expr) -> pl.DataFrame:
    """Take the files that meet `condition` out of use. One that is out of use already keeps its rule."""
    is_affected = _IN_USE & condition
    return files.with_columns(
        rule=pl.when(is_affected).then(pl.lit(rule)).otherwise("rule"),
        why=pl.when(is_affected).then(pl.lit(why) if isinstance(why, str) else why).otherwise("why"),
    )


def _list_with_groups(tree: FileTree, settings: Ingest) -> pl.DataFrame:
    """Return the table of files, with each image's `group` and `unit`. An image that lacks one could leak."""
    labels = Labels(tree.without(find_masks(tree)))
    ties = {"group": settings.group, "unit": settings.unit}
    wanted = {column: attribute_name(name) for column, name in ties.items() if name}
    identities = dicos_headers.read_identities(tree.root, labels.entries)
    if wanted:
        _add_attributes(labels, settings, set(wanted.values()))
        dicos_headers.add_attributes(labels.entries, identities)

    files = pl.DataFrame({"name": tree.files}).with_columns(
        pl.lit(None, pl.String).alias(column) for column in ("group", "unit", "rule", "why")
    )
    is_image = pl.col("name").is_in(list(labels.entries))
    files = _leave_out(files, ~is_image, NOT_AN_IMAGE, "it is no image, or it is a mask. Labels are ignored here")
    # An id that is common in this folder may still be that of a test bag, so here every id is believed.
    for column, by_image in dicos_headers.stated_ties(identities).items():
        files = files.with_columns(pl.Series(column, map(by_image.get, tree.files), pl.String))
    for column, attribute in wanted.items():
        given = {name: entry.attributes.get(attribute) for name, entry in labels.entries.items()}
        values = {name: fold(value) for name, value in given.items() if value and value != CONFLICT}
        values = {name: value for name, value in values.items() if value not in _UNKNOWN}
        if not values:
            raise ThreatscopeError(
                f"The dataset's {column} is {attribute}, but no image in {tree.shown_as} has one, so any of them may "
                f"share its {column} with a test image. Put a CSV table with the columns filename and {attribute} "
                "into that folder, or give the dataset an ingest.pattern that fits these files' names too."
            )
        files = files.with_columns(pl.Series(column, map(values.get, tree.files), pl.String))
        files = _leave_out(files, pl.col(column).is_null(), f"no-{column}", f"it has no {attribute}, or several")
    return files


def _spelt_like(values: pl.Series, known: pl.Series) -> pl.Series:
    """Write each whole number as the dataset does. A spreadsheet turns the person 017 into 17 or 17.0."""
    spellings = set(known.drop_nulls())
    by_number = {match[1]: value for value in sorted(spellings) if (match := _WHOLE_NUMBER.fullmatch(value))}
    respelt = {
        value: by_number.get(match[1], value)
        for value in set(values.drop_nulls()) - spellings
        if (match := _WHOLE_NUMBER.fullmatch(value))
    }
    return values.replace(respelt)


def _add_attributes(labels: Labels, settings: Ingest, attributes: set[str]) -> None:
    """Give the images the columns of each table that has one of `attributes`, and what the pattern finds in names."""
    for file in labels.tree.files_with_suffix(*sheets.SUFFIXES):
        sheet = sheets.open_sheet(labels.tree, file, ["image"])
        if sheet and attributes.intersection(map(attribute_name, sheet.header)):
            sheets.attach_side_table(labels, file)
    if settings.pattern:
        add_attributes_from_names(labels.entries, settings.pattern)


def _sample(files: pl.DataFrame, most_images: int) -> pl.DataFrame:
    """Keep the images whose names have the lowest hashes. That opens no file, and few change as the folder grows."""
    names = files.filter(_IN_USE)["name"]
    sample = heapq.nsmallest(most_images, names, key=lambda name: hashlib.sha256(name.encode()).digest())
    return _leave_out(files, ~pl.col("name").is_in(sample), NOT_SAMPLED, "")


def _read_images(files: pl.DataFrame, folder: Path) -> tuple[pl.DataFrame, Thumbnails]:
    """Decode each image in use once. Return the table with what was found, and the readable images' thumbnails."""

    def read(name: str) -> tuple[str, ImageInfo] | ImageError:
        try:
            content = read_image_file(folder / name)
            return hashlib.sha256(content).hexdigest(), inspect(content)
        except ImageError as error:
            return error

    names = files.filter(_IN_USE)["name"].to_list()
    rows = []
    infos = []
    errors = {}
    for name, outcome in zip(names, map_in_threads(read, names, "Reading unlabelled images"), strict=True):
        if isinstance(outcome, ImageError):
            errors[name] = str(outcome)
        else:
            sha256, info = outcome
            rows.append((name, sha256, info.width, info.height))
            infos.append(info)
    thumbnails = Thumbnails.from_infos(infos)
    images = pl.DataFrame(rows, {column: IMAGES[column] for column in _COLUMNS[:4]}, orient="row")
    files = files.join(images.with_columns(fingerprints(thumbnails.whole)), "name", how="left", maintain_order="left")
    error = pl.col("name").replace_strict(errors, default=None, return_dtype=pl.String)
    return _leave_out(files, error.is_not_null(), "corrupt-image", error), thumbnails


def _in_place(images: pl.DataFrame, folder: Path, like: Shards) -> FilesInPlace:
    paths = {sha256: (folder / name).absolute() for name, sha256 in images.select("name", "sha256").rows()}
    return FilesInPlace(paths, like.window, like.wiener)


def _left_out_table(files: pl.DataFrame, tree: FileTree, most_images: int) -> pl.DataFrame:
    named = files.filter(pl.col("rule") != NOT_SAMPLED)
    rows = [(tree.show(name), rule, why, 1) for name, rule, why in named.select("name", "rule", "why").rows()]
    if not_sampled := len(files.filter(rule=NOT_SAMPLED)):
        why = f"only the {most_images:,} images whose names have the lowest SHA-256 are read"
        rows.append((tree.shown_as, NOT_SAMPLED, why, not_sampled))
    return pl.DataFrame(rows, LEFT_OUT, orient="row")
