"""What changed between two versions of a dataset."""

from typing import Any

import polars as pl

from threatscope.data.dataset import CORNERS, Dataset
from threatscope.data.summary import summarise


def diff(old: Dataset, new: Dataset) -> dict[str, Any]:
    """Images are paired by name, and those left over by their pixels."""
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
    return {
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


def _states(dataset: Dataset) -> pl.DataFrame:
    box = pl.concat_str("class", pl.col(CORNERS).round(1), "crowd", separator=" ")
    labels = dataset.boxes.group_by(name="image").agg(labels=box.sort().str.join("\n"))
    place = pl.coalesce("set aside: " + pl.col("set_aside"), "split", "supplied_split")
    return dataset.images.select("name", "sha256", place=place).join(labels, "name", how="left", maintain_order="left")
