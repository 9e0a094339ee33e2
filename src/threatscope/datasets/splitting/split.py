"""Splits a dataset into train, val and test, so that nothing leaks and no image ever changes its split.

Two images are *tied* if they are duplicates or frames of one video, or share a group or a unit. An image that the
ledger knows, by its bytes or by its fingerprint, keeps its split. A new image follows its ties, then the split that
came with it, and the rest are drawn. Where tied images are in different splits, those nearer to training are set
aside, so that test data stays whole.

The steps pass on a working table, with a row for each image in use and for each deleted image in the ledger. A split
is held there as its *rank*: its index in SPLITS. Beside the columns of TIES, the table has:

    rank           the image's split, or null until it has one
    supplied       the split that came with the data
    preferred      the split to give it if its ties decide nothing
    is_deleted     it is in the ledger only
    is_fixed       it must not be moved out of training to fill a missing split
    set_aside      the rule that takes it out of use
    leak           which image of another split it is tied to, in words
    cluster        a number that it shares with all images that are tied to it, directly or not
"""

from dataclasses import replace

import numpy as np
import polars as pl

from threatscope.config.datasets import Split
from threatscope.datasets.dataset import SPLITS, Dataset, Finding
from threatscope.datasets.splitting.drawing import TRAIN, draw_splits
from threatscope.datasets.splitting.duplicates.fingerprint import match_fingerprints
from threatscope.datasets.splitting.duplicates.neighbours import connected_components, links_by_value
from threatscope.datasets.splitting.ledger import LEDGER, file_hash, name_without_suffix
from threatscope.datasets.splitting.training_only import is_training_only, keep_to_training

# Each column that ties images together, with the words for it in a finding.
TIES = {
    "copies": "is a copy of",
    "sequence": "is a frame of the same video as",
    "group": "shares its group with",
    "unit": "shares its unit with",
}
_LEAK_REMEDY = (
    "A model that was trained on it has seen held-out data, and must be trained again. "
    "To keep this image instead, name the other in validate.set_aside.files."
)
_RANK = pl.col("rank")
_IN_USE = pl.col("set_aside").is_null()


def split(dataset: Dataset, settings: Split, ledger: pl.DataFrame) -> tuple[Dataset, pl.DataFrame]:
    """Give each image in use a split. Returns the dataset, and the ledger with the new images added."""
    ledger = _fill_in_fingerprints(ledger, dataset.images)
    rows = _working_table(dataset.in_use().images, ledger, settings)
    # First the ledger decides, for the images that it knows and for those tied to them.
    rows = _follow_ties(_set_aside_leaks(rows))
    # Then the supplied splits decide, in the same way.
    rows = rows.with_columns(_RANK.fill_null(pl.when(_IN_USE).then("preferred")))
    rows = _follow_ties(_set_aside_leaks(rows))
    # The rest is drawn, a cluster at a time.
    rows = _add_clusters(rows).filter(~pl.col("is_deleted"))
    rows = draw_splits(rows, dataset, settings)
    rows = rows.with_columns(split=_RANK.replace_strict(dict(enumerate(SPLITS)), default=None, return_dtype=pl.String))

    entries = rows.drop_nulls("split").select(LEDGER.names())
    new_ledger = pl.concat([entries, ledger.join(entries, ["name", "hash"], how="anti")])
    if rows["set_aside"].count() and len(new_ledger) > len(ledger):
        # What is set aside can depend on which images are new. The next run must find nothing to change.
        return split(dataset, settings, new_ledger)
    return keep_to_training(_apply_splits(dataset, rows), settings), new_ledger


def supplied_leaks(dataset: Dataset) -> list[Finding]:
    """Return a finding for each leak between the splits that came with the data. The dataset is not changed."""
    rows = _working_table(dataset.in_use().images.drop_nulls("sha256"), LEDGER.to_frame(), Split())
    return _findings(_set_aside_leaks(rows.with_columns(rank="preferred")), dataset.info.shown_as)


def _rank_of(column: str) -> pl.Expr:
    ranks = {name: rank for rank, name in enumerate(SPLITS)}
    return pl.col(column).replace_strict(ranks, default=None, return_dtype=pl.Int8)


def _fill_in_fingerprints(ledger: pl.DataFrame, images: pl.DataFrame) -> pl.DataFrame:
    """Give the ledger's rows that have no fingerprint that of their image, if it is still there, in use or not."""
    current = images.select(hash=file_hash(), current="fingerprint").unique("hash")
    ledger = ledger.join(current, "hash", how="left", maintain_order="left")
    return ledger.with_columns(pl.col("fingerprint").fill_null(pl.col("current"))).drop("current")


def _working_table(images: pl.DataFrame, ledger: pl.DataFrame, settings: Split) -> pl.DataFrame:
    """Return the working table, in which the images that the ledger knows have their `rank`."""
    ledger = ledger.with_columns(rank=_rank_of("split"), stem=name_without_suffix())
    supplied = _rank_of("supplied_split") if settings.supplied else pl.lit(None, pl.Int8)
    training_only = is_training_only(settings)
    rows = images.select(
        "name",
        "fingerprint",
        *TIES,
        stem=name_without_suffix(),
        hash=file_hash(),
        training_only=training_only,
        supplied=pl.when(training_only).then(pl.lit(TRAIN, pl.Int8)).otherwise(supplied),
    )
    deleted = ledger.join(rows, "hash", how="anti").with_columns(picture="fingerprint")
    # A new file may show the picture of a deleted one.
    is_new = ~pl.col("hash").is_in(ledger["hash"].implode())
    new_fingerprints = rows.select(pl.when(is_new).then("fingerprint")).to_series()
    rows = rows.with_columns(picture=match_fingerprints(new_fingerprints, deleted["picture"]))

    def rank_by(entries: pl.DataFrame, *keys: str) -> pl.Series:
        """Return, for each image, the highest rank among the ledger's `entries` that match it on `keys`."""
        ranks = entries.group_by(keys).agg(_RANK.max())
        return rows.select(keys).join(ranks, keys, how="left", maintain_order="left")["rank"]

    rank_by_content = pl.coalesce(
        rank_by(ledger, "name", "hash"),
        rank_by(ledger, "hash"),
        rank_by(deleted, "stem", "picture"),
        rank_by(deleted, "picture"),
    )
    # A name alone may mean a file saved again or a number used again, so it yields to the image's ties.
    rank_by_name = pl.coalesce(rank_by(ledger, "name"), rank_by(deleted, "stem"))
    rows = rows.with_columns(rank=rank_by_content, by_name=rank_by_name, is_deleted=False)
    rows = rows.with_columns(preferred=pl.coalesce("by_name", "supplied"))
    # Deleted images still hold their groups to their splits, because models have trained on them.
    deleted = deleted.select("name", "group", "unit", "rank", is_deleted=True)
    return pl.concat([rows, deleted], how="diagonal").with_columns(
        is_fixed=_RANK.is_not_null() | pl.col("by_name").is_not_null() | pl.col("training_only"),
        set_aside=pl.lit(None, pl.String),
        leak=pl.lit(None, pl.String),
    )


def _ties_in(rows: pl.DataFrame) -> list[str]:
    """Return the columns of TIES in which any row has a value."""
    return [tie for tie in TIES if rows[tie].count()]


def _over_ties(rows: pl.DataFrame, aggregate: pl.Expr) -> list[pl.Expr]:
    """Return, for each kind of tie, `aggregate` over the images that share it. It is null for an image with none."""
    per_tie = [pl.when(pl.col(tie).is_not_null()).then(aggregate.over(tie)) for tie in _ties_in(rows)]
    return [*per_tie] if per_tie else [pl.lit(None)]


def _set_aside_leaks(rows: pl.DataFrame) -> pl.DataFrame:
    """Set aside each image that is tied to one in a split further from training."""
    rank_in_use = pl.when(_IN_USE & ~pl.col("is_deleted")).then(_RANK)
    for tie in _ties_in(rows):
        is_below_its_ties = pl.col(tie).is_not_null() & (rank_in_use < rank_in_use.max().over(tie))
        leaks = rows.select(is_below_its_ties.fill_null(False)).to_series()
        if not leaks.any():
            continue
        held_out = rows.filter(rank_in_use.is_not_null()).sort("rank", "name").group_by(tie).agg(pl.col("name").last())
        held_out_name = pl.col(tie).replace_strict(held_out[tie], held_out["name"], default=None)
        rows = rows.with_columns(
            set_aside=pl.when(leaks).then(pl.lit("leak")).otherwise("set_aside"),
            leak=pl.when(leaks).then(pl.lit(f"{TIES[tie]} ") + held_out_name).otherwise("leak"),
        )
    return rows


def _follow_ties(rows: pl.DataFrame) -> pl.DataFrame:
    """Give each image without a split that of the images it is tied to. Set aside any that would join two splits."""
    rank_in_use = pl.when(_IN_USE).then(_RANK)
    is_waiting = _RANK.is_null() & _IN_USE
    while rows["rank"].count():
        lowest = pl.min_horizontal(_over_ties(rows, rank_in_use.min()))
        highest = pl.max_horizontal(_over_ties(rows, rank_in_use.max()))
        rows = rows.with_columns(lowest=pl.when(is_waiting).then(lowest), highest=pl.when(is_waiting).then(highest))
        if not rows["lowest"].count():
            break
        # Two waiting images that are tied to each other may also be pulled to different splits.
        pulled_to = pl.when(pl.col("lowest") == pl.col("highest")).then("lowest")
        joins_splits = pl.col("lowest") < pl.max_horizontal("highest", *_over_ties(rows, pulled_to.max()))
        rows = rows.with_columns(
            rank=pl.when(~joins_splits).then(pl.col("lowest").cast(pl.Int8)).otherwise(_RANK),
            set_aside=pl.when(joins_splits).then(pl.lit("joins-splits")).otherwise("set_aside"),
        )
    return rows


def _add_clusters(rows: pl.DataFrame) -> pl.DataFrame:
    """Number the sets of tied images. If one image of a set is fixed in its split, all are."""
    in_use = rows.with_row_index("row").filter(_IN_USE)
    clusters = connected_components(len(rows), np.concatenate([links_by_value(in_use, tie) for tie in TIES]))
    rows = rows.with_columns(cluster=pl.Series(clusters, dtype=pl.Int32))
    return rows.with_columns(pl.col("is_fixed").any().over("cluster"))


def _apply_splits(dataset: Dataset, rows: pl.DataFrame) -> Dataset:
    """Copy the splits, the images set aside and the findings from the finished working table to the dataset."""
    placed = rows.filter(_IN_USE).select("name", "split", "cluster", uses=pl.lit(1, pl.Int32))
    images = dataset.images.update(placed, on="name").with_columns(pl.col("uses").fill_null(0))
    reasons = dict(rows.drop_nulls("set_aside").select("name", "set_aside").rows())
    return replace(dataset, images=images).with_set_aside(reasons).with_findings(_findings(rows, dataset.info.shown_as))


def _findings(rows: pl.DataFrame, shown_as: str) -> list[Finding]:
    """Return a warning for each image that was set aside, or that came as val or test data and is elsewhere."""
    findings = []
    is_not_as_supplied = (pl.col("supplied") > TRAIN) & (pl.col("supplied") != _RANK)
    for row in rows.filter(~_IN_USE | is_not_as_supplied).iter_rows(named=True):
        rule = row["set_aside"] or "split-kept"
        if rule == "leak":
            message = f"it {row['leak']}, which is in another split, so `split` sets it aside. {_LEAK_REMEDY}"
        elif rule == "joins-splits":
            message = (
                "its copies, its video or its group are in different splits, so it is set aside. "
                "If its group is wrong, correct that."
            )
        else:
            message = (
                f"it came as {SPLITS[row['supplied']]}, but it or its group is already in {SPLITS[row['rank']]}, "
                "and stays there."
            )
        findings.append(Finding(rule, "warning", f"{shown_as}/{row['name']}", message, row["name"]))
    return findings
