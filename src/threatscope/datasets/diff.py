"""What changed between two versions of a dataset."""

from typing import Any

import polars as pl

from threatscope.datasets.dataset import CORNERS, SLICE, Dataset
from threatscope.datasets.slices import DIFFICULTY
from threatscope.datasets.summary import summarise


def diff(old: Dataset, new: Dataset) -> dict[str, Any]:
    """Images are paired by name, and those left over by their pixels.

    `columns_changed` (an image's group, unit, slices or model role) and `context` are present only if they differ.
    """
    before, after = _states(old), _states(new)
    pairs = before.join(after, "name", suffix="_new").with_columns(name_new="name")
    gone, come = before.join(after, "name", how="anti"), after.join(before, "name", how="anti")
    nth = pl.int_range(pl.len()).over("sha256")
    renamed = gone.with_columns(nth=nth).join(
        come.with_columns(nth=nth), ["sha256", "nth"], suffix="_new", coalesce=False
    )
    pairs = pl.concat([pairs, renamed.select(pairs.columns)]).sort("name_new")

    def changed(column: str) -> list[dict[str, Any]]:
        rows = pairs.filter(pl.col(column).ne_missing(pl.col(f"{column}_new")))
        return rows.select(image="name_new", was=column, now=f"{column}_new").to_dicts()

    counts = summarise(old)["classes"], summarise(new)["classes"]
    changes: dict[str, Any] = {
        "added": come.join(renamed, left_on="name", right_on="name_new", how="anti")["name"].sort().to_list(),
        "removed": gone.join(renamed, "name", how="anti")["name"].sort().to_list(),
        "renamed": changed("name"),
        "pixels_changed": [row["image"] for row in changed("sha256")],
        "relabelled": [row["image"] for row in changed("labels")],
        "moved": changed("place"),
        "classes": {
            name: {"was": counts[0].get(name, 0), "now": counts[1].get(name, 0)}
            for name in counts[0] | counts[1]
            if counts[0].get(name) != counts[1].get(name)
        },
    }
    if described := [row["image"] for row in changed("columns")]:
        changes["columns_changed"] = described
    if set(old.info.context) != set(new.info.context):
        changes["context"] = {"was": old.info.context, "now": new.info.context}
    return changes


def _states(dataset: Dataset) -> pl.DataFrame:
    """A row for each image, with all that is compared as text."""
    box = pl.concat_str("class", pl.col(CORNERS).round(1), "crowd", "mask", separator=" ", ignore_nulls=True)
    labels = dataset.boxes.group_by(name="image").agg(labels=box.sort().str.join("\n"))
    place = pl.coalesce("set aside: " + pl.col("set_aside"), "split", "supplied_split")
    # A derived difficulty only repeats what the labels say.
    slices = sorted(set(dataset.slices) - ({DIFFICULTY} if dataset.info.difficulty_is_derived else set()))
    names = ["group", "unit", "model_role", *(SLICE + name for name in slices)]
    columns = pl.concat_str([f"{name}=" + pl.col(name) for name in names], separator="\n", ignore_nulls=True)
    images = dataset.images.select("name", "sha256", place=place, columns=columns)
    return images.join(labels, "name", how="left", maintain_order="left")
