"""Lists what changed between two versions of a dataset, for `threatscope diff`."""

from typing import Any

import polars as pl

from threatscope.datasets.dataset import CORNERS, SLICE, Dataset
from threatscope.datasets.slices import DIFFICULTY
from threatscope.datasets.summary import summarise


def diff(old: Dataset, new: Dataset) -> dict[str, Any]:
    """Return the changes from `old` to `new`, as `threatscope diff --json` prints them.

    Images are paired by name, and those left over by their file's hash. The keys `columns_changed` (an image's
    group, unit, slices or model role) and `context` are present only if there is such a change.
    """
    before = _comparable_images(old)
    after = _comparable_images(new)
    only_before = before.join(after, "name", how="anti")
    only_after = after.join(before, "name", how="anti")
    renamed = _pair_by_hash(only_before, only_after)
    same_name = before.join(after, "name", suffix="_new").with_columns(name_new="name")
    pairs = pl.concat([same_name, renamed.select(same_name.columns)]).sort("name_new")
    added = only_after.join(renamed, left_on="name", right_on="name_new", how="anti")
    removed = only_before.join(renamed, "name", how="anti")

    def changes_in(column: str) -> list[dict[str, Any]]:
        rows = pairs.filter(pl.col(column).ne_missing(pl.col(f"{column}_new")))
        return rows.select(image="name_new", was=column, now=f"{column}_new").to_dicts()

    changes: dict[str, Any] = {
        "added": added["name"].sort().to_list(),
        "removed": removed["name"].sort().to_list(),
        "renamed": changes_in("name"),
        "pixels_changed": [row["image"] for row in changes_in("sha256")],
        "relabelled": [row["image"] for row in changes_in("labels")],
        "moved": changes_in("split"),
        "classes": _class_count_changes(old, new),
    }
    if column_changes := changes_in("columns"):
        changes["columns_changed"] = [row["image"] for row in column_changes]
    if set(old.info.context) != set(new.info.context):
        changes["context"] = {"was": old.info.context, "now": new.info.context}
    return changes


def _pair_by_hash(before: pl.DataFrame, after: pl.DataFrame) -> pl.DataFrame:
    """Pair images that have the same bytes, one to one. The columns of `after` get the suffix `_new`."""
    occurrence = pl.int_range(pl.len()).over("sha256").alias("occurrence")
    return before.with_columns(occurrence).join(
        after.with_columns(occurrence), ["sha256", "occurrence"], suffix="_new", coalesce=False
    )


def _class_count_changes(old: Dataset, new: Dataset) -> dict[str, dict[str, int]]:
    before = summarise(old)["classes"]
    after = summarise(new)["classes"]
    return {
        name: {"was": before.get(name, 0), "now": after.get(name, 0)}
        for name in before | after
        if before.get(name) != after.get(name)
    }


def _comparable_images(dataset: Dataset) -> pl.DataFrame:
    """Return a row for each image, with its `name`, `sha256`, `split`, `columns` and `labels`, each as one text."""
    box = pl.concat_str("class", pl.col(CORNERS).round(1), "crowd", "mask", separator=" ", ignore_nulls=True)
    labels = dataset.boxes.group_by(name="image").agg(labels=box.sort().str.join("\n"))
    split = pl.coalesce("set aside: " + pl.col("set_aside"), "split", "supplied_split")
    slices = set(dataset.slices)
    if dataset.info.difficulty_is_derived:
        slices.discard(DIFFICULTY)  # It only repeats what the labels say.
    names = ["group", "unit", "model_role", *(SLICE + name for name in sorted(slices))]
    columns = pl.concat_str([f"{name}=" + pl.col(name) for name in names], separator="\n", ignore_nulls=True)
    images = dataset.images.select("name", "sha256", split=split, columns=columns)
    return images.join(labels, "name", how="left", maintain_order="left")
