"""Splits that leak nothing and stay put.

Two images are tied if they are copies or frames of one video, or share a group or a unit. An image that the ledger
knows, by its bytes or by its fingerprint, keeps its split. A new one follows its ties, then the split that came with
it, and the rest are drawn. Where tied images are in different splits, those nearer to training are set aside, so that
test data stays whole.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from threatscope.config.datasets import Split
from threatscope.datasets.dataset import SLICE, SPLITS, Dataset, Finding
from threatscope.datasets.slices import DIFFICULTY
from threatscope.datasets.splitting.duplicates.fingerprint import match_fingerprints
from threatscope.datasets.splitting.duplicates.neighbours import components, same_value
from threatscope.datasets.splitting.ledger import LEDGER, file_hash, name_without_suffix
from threatscope.datasets.splitting.training_only import is_training_only, keep_to_training

# Each column that ties images together, with the words for it in a finding.
TIES = {
    "copies": "is a copy of",
    "sequence": "is a frame of the same video as",
    "group": "shares its group with",
    "unit": "shares its unit with",
}
TRAIN = 0
_REMEDY = (
    "A model that was trained on it has seen held-out data, and must be trained again. "
    "To keep this image instead, name the other in validate.set_aside.files."
)

# The working table has a row for each image in use. `rank` is its place in SPLITS, once it has one.
rank, aside = pl.col("rank"), pl.col("aside")


def split(dataset: Dataset, settings: Split, ledger: pl.DataFrame) -> tuple[Dataset, pl.DataFrame]:
    """The dataset with its splits, and the ledger with its new images."""
    ledger = _with_fingerprints(ledger, dataset.images)
    rows = _recalled(dataset.in_use().images, ledger, settings)
    rows = _follow_ties(_mend(rows))
    rows = _mend(rows.with_columns(rank.fill_null(pl.when(aside.is_null()).then("wanted"))))
    rows = _clustered(_follow_ties(rows))
    rows = _draw(rows.filter(~pl.col("gone")), _strata(dataset), settings)

    named = rows.with_columns(split=rank.replace_strict(dict(enumerate(SPLITS)), default=None, return_dtype=pl.String))
    placed = named.filter(aside.is_null()).select("name", "split", "cluster", uses=pl.lit(1, pl.Int32))
    images = dataset.images.update(placed, on="name").with_columns(pl.col("uses").fill_null(0))
    result = replace(dataset, images=images).with_set_aside(
        dict(named.drop_nulls("aside").select("name", "aside").rows())
    )
    entries = named.drop_nulls("split").select(LEDGER.names())
    extended = pl.concat([entries, ledger.join(entries, ["name", "hash"], how="anti")])
    if named["aside"].count() and len(extended) > len(ledger):
        # What is set aside can depend on which images are new. The next run must find nothing to change.
        return split(dataset, settings, extended)
    return keep_to_training(result.with_findings(_findings(named, dataset.info.shown_as)), settings), extended


def supplied_leaks(dataset: Dataset) -> list[Finding]:
    """What `split` would mend in the splits that came with the data."""
    rows = _recalled(dataset.in_use().images.drop_nulls("sha256"), LEDGER.to_frame(), Split())
    return _findings(_mend(rows.with_columns(rank="wanted")), dataset.info.shown_as)


def _ranked(column: str) -> pl.Expr:
    return pl.col(column).replace_strict(
        {name: place for place, name in enumerate(SPLITS)}, default=None, return_dtype=pl.Int8
    )


def _with_fingerprints(ledger: pl.DataFrame, images: pl.DataFrame) -> pl.DataFrame:
    """Give the rows that have no fingerprint that of their image, if it is still there, in use or not."""
    current = images.select(hash=file_hash(), current="fingerprint").unique("hash")
    ledger = ledger.join(current, "hash", how="left", maintain_order="left")
    return ledger.with_columns(pl.col("fingerprint").fill_null(pl.col("current"))).drop("current")


def _recalled(images: pl.DataFrame, ledger: pl.DataFrame, settings: Split) -> pl.DataFrame:
    """The working table: the images with what the ledger knows of them, and the ledger's images that are gone."""
    ledger = ledger.with_columns(rank=_ranked("split"), stem=name_without_suffix())
    rows = images.select(
        "name", "fingerprint", *TIES, stem=name_without_suffix(), hash=file_hash(), supplied=_ranked("supplied_split")
    )
    if not settings.supplied:
        rows = rows.with_columns(supplied=pl.lit(None, pl.Int8))
    rows = rows.with_columns(training_only=images.select(is_training_only(settings)).to_series())
    rows = rows.with_columns(supplied=pl.when("training_only").then(pl.lit(TRAIN, pl.Int8)).otherwise("supplied"))
    gone = ledger.join(rows, "hash", how="anti").with_columns(picture="fingerprint")
    unknown = rows.select(pl.when(~pl.col("hash").is_in(ledger["hash"].implode())).then("fingerprint")).to_series()
    rows = rows.with_columns(picture=match_fingerprints(unknown, gone["picture"]))
    for column, keys, entries in (
        ("rank", ["name", "hash"], ledger),
        ("by_hash", ["hash"], ledger),
        ("resaved", ["stem", "picture"], gone),
        ("by_picture", ["picture"], gone),
        ("by_name", ["name"], ledger),
        ("by_stem", ["stem"], gone),
    ):
        rows = rows.join(entries.group_by(keys).agg(rank.max().alias(column)), keys, how="left", maintain_order="left")
    rows = rows.with_columns(by_name=pl.coalesce("by_name", "by_stem"))
    # A name alone may mean a file saved again or a number used again, so it yields to the image's ties.
    rows = rows.with_columns(
        rank=pl.coalesce("rank", "by_hash", "resaved", "by_picture"),
        wanted=pl.coalesce("by_name", "supplied"),
        gone=False,
    )
    # Deleted images still hold their groups to their splits: models have trained on them.
    gone = gone.select("name", "group", "unit", "rank", gone=True)
    return pl.concat([rows, gone], how="diagonal").with_columns(
        known=rank.is_not_null() | pl.col("by_name").is_not_null() | pl.col("training_only"),
        aside=pl.lit(None, pl.String),
        other=pl.lit(None, pl.String),
    )


def _over_ties(rows: pl.DataFrame, value: pl.Expr) -> list[pl.Expr]:
    return [pl.when(pl.col(tie).is_not_null()).then(value.over(tie)) for tie in TIES if rows[tie].count()] or [
        pl.lit(None)
    ]


def _mend(rows: pl.DataFrame) -> pl.DataFrame:
    """Set aside each image that is tied to one in a later split."""
    live = pl.when(aside.is_null() & ~pl.col("gone")).then(rank)
    for tie in (tie for tie in TIES if rows[tie].count()):
        leaks = (pl.col(tie).is_not_null() & (live < live.max().over(tie))).fill_null(False)
        if (found := rows.select(leaks).to_series()).any():
            latest = rows.filter(live.is_not_null()).sort("rank", "name").group_by(tie).agg(pl.col("name").last())
            other = pl.col(tie).replace_strict(latest[tie], latest["name"], default=None)
            rows = rows.with_columns(
                aside=pl.when(found).then(pl.lit("leak")).otherwise(aside),
                other=pl.when(found).then(pl.lit(f"{TIES[tie]} ") + other).otherwise("other"),
            )
    return rows


def _follow_ties(rows: pl.DataFrame) -> pl.DataFrame:
    """Give new images the split of those that they are tied to, and set aside any that would join two."""
    live, waiting = pl.when(aside.is_null()).then(rank), rank.is_null() & aside.is_null()
    while rows["rank"].count():
        low, high = (pl.min_horizontal(_over_ties(rows, live.min())), pl.max_horizontal(_over_ties(rows, live.max())))
        rows = rows.with_columns(low=pl.when(waiting).then(low), high=pl.when(waiting).then(high))
        if not rows["low"].count():
            break
        # Two new images that are tied to each other may also be pulled to different splits.
        pulled = pl.when(pl.col("low") == pl.col("high")).then("low")
        joins = pl.col("low") < pl.max_horizontal("high", *_over_ties(rows, pulled.max()))
        rows = rows.with_columns(
            rank=pl.when(~joins).then(pl.col("low").cast(pl.Int8)).otherwise(rank),
            aside=pl.when(joins).then(pl.lit("joins-splits")).otherwise(aside),
        )
    return rows


def _clustered(rows: pl.DataFrame) -> pl.DataFrame:
    """Number the sets of tied images, and mark as known those that the ledger holds in place."""
    live = rows.with_row_index("row").filter(aside.is_null())
    clusters = components(len(rows), np.concatenate([same_value(live, tie) for tie in TIES]))
    rows = rows.with_columns(cluster=pl.Series(clusters, dtype=pl.Int32))
    return rows.with_columns(pl.col("known").any().over("cluster"))


def _strata(dataset: Dataset) -> pl.DataFrame:
    """Each image's difficulty, and its rarest threat as a rank among the classes."""
    counts = dataset.threat_boxes.group_by("class").len().sort("len", "class").with_row_index("rarest")
    rarest = dataset.threat_boxes.join(counts, "class").group_by(name="image").agg(pl.col("rarest").min())
    return dataset.images.select("name", difficulty=SLICE + DIFFICULTY).join(rarest, "name", how="left")


def _draw(rows: pl.DataFrame, strata: pl.DataFrame, settings: Split) -> pl.DataFrame:
    """Draw the images that have no split; then carve from the supplied training images what was not supplied."""
    shares = np.array([1 - settings.val - settings.test, settings.val, settings.test])
    rows = rows.join(strata, "name", how="left", maintain_order="left")
    lacking = [place for place in (1, 2) if place not in rows["supplied"]]
    carvable = (rank == TRAIN) & ~pl.col("known") & aside.is_null() & bool(lacking)
    rows = rows.with_columns(free=rank.is_null() & aside.is_null(), carvable=carvable.fill_null(False))
    for pool, allowed in (("free", [0, 1, 2]), ("carvable", [TRAIN, *lacking])):
        if not rows[pool].any():
            continue
        have = np.bincount(rows.filter(~pl.col(pool), aside.is_null())["rank"].drop_nulls(), minlength=3)
        size = rows[pool].sum()
        need = (shares * (have.sum() + size) - have).clip(1e-9) * np.isin(range(3), allowed)
        if pool == "carvable":
            need[TRAIN] = max(size - need[1:].sum(), size / 2)
        clusters = _in_drawing_order(rows.filter(pool), settings.seed)
        dealt = _deal(
            clusters["size"].to_list(), (need / need.sum()).tolist(), [place for place in allowed if not have[place]]
        )
        drawn = pl.col("cluster").replace_strict(clusters["cluster"], pl.Series(dealt, dtype=pl.Int8), default=None)
        rows = rows.with_columns(rank=pl.when(pool).then(drawn).otherwise(rank))
    return rows


def _in_drawing_order(rows: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Stratum by stratum, and inside each shuffled by the pixels' hashes, which no machine or library changes."""
    clusters = rows.group_by("cluster").agg(pl.col("difficulty", "rarest", "hash").min(), size=pl.len())
    keys = clusters["hash"].str.head(15).str.to_integer(base=16).to_numpy().astype(np.uint64)
    shuffled = keys * np.uint64((0x9E3779B97F4A7C15 * (2 * seed + 1)) % 2**64)
    return clusters.with_columns(order=shuffled).sort("difficulty", "rarest", "order", "hash")


def _deal(sizes: list[int], shares: list[float], empty: list[int]) -> list[int]:
    """Give each cluster to the split that is furthest behind its share. The `empty` ones each get at least one."""
    given, dealt = [0, 0, 0], []
    for size in sizes:
        # Sainte-Laguë's rule for seats, which favours neither the large split nor the small ones.
        filled = [(held + size / 2) / share if share else np.inf for held, share in zip(given, shares, strict=True)]
        dealt.append(filled.index(min(filled)))
        given[dealt[-1]] += size
    for place in [place for place in empty if place not in dealt]:
        counts = [dealt.count(giver) - (giver in empty) for giver in range(3)]
        if max(counts) > 0:
            spare = [index for index, giver in enumerate(dealt) if giver == counts.index(max(counts))]
            dealt[min(spare, key=sizes.__getitem__)] = place
    return dealt


def _findings(rows: pl.DataFrame, shown_as: str) -> list[Finding]:
    findings = []
    moved = (pl.col("supplied") > TRAIN) & (pl.col("supplied") != rank)
    for row in rows.filter(aside.is_not_null() | moved).iter_rows(named=True):
        if row["aside"] == "leak":
            rule, message = "leak", f"it {row['other']}, which is in another split, so `split` sets it aside. {_REMEDY}"
        elif row["aside"]:
            rule, message = (
                "joins-splits",
                "its copies, its video or its group are in different splits, so it is set aside. "
                "If its group is wrong, correct that.",
            )
        else:
            rule, message = (
                "split-kept",
                f"it came as {SPLITS[row['supplied']]}, but it or its group is already in {SPLITS[row['rank']]}, "
                "and stays there.",
            )
        findings.append(Finding(rule, "warning", f"{shown_as}/{row['name']}", message, row["name"]))
    return findings
