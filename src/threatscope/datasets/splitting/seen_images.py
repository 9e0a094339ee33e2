"""Checks for leakage: whether a test split holds images that a model was trained or tuned on."""

from pathlib import Path
from typing import NamedTuple

import polars as pl

from threatscope.core.errors import format_list
from threatscope.datasets.dataset import Dataset, with_all_columns
from threatscope.datasets.splitting.duplicates.fingerprint import match_fingerprints
from threatscope.datasets.splitting.ledger import LEDGER, file_hash, name_without_suffix, read_ledger

SEEN = pl.Schema(dict.fromkeys(["sha256", "group", "unit", "fingerprint"], pl.String))
# A stored list has two more columns. `split` is how the image was used: train, val or UNLABELLED. A row with `unlisted`
# is no image: it names a teacher or a parent model whose images are not known.
STORED_SEEN = pl.Schema(SEEN | dict.fromkeys(["split", "unlisted"], pl.String))
UNLABELLED = "unlabelled"


class Leakage(NamedTuple):
    """The names of the test images that a model has seen, or may have seen."""

    leaked: list[str]  # The model has seen them, their duplicates, their video, their group or their unit.
    unverified: list[str]  # They are newer than the model, and images that it saw are gone and left no fingerprint.

    def describe(self) -> str:
        """Return the result as a clause for the gate's report, in which "it" is the model."""
        if self.leaked:
            examples = format_list(self.leaked, 3)
            return f"it has seen {len(self.leaked)} test images, their copies or their groups: {examples}"
        if self.unverified:
            return (
                f"images that it has seen are gone and left no fingerprint, so {len(self.unverified)} newer test "
                f"images may be copies of them: {format_list(self.unverified, 3)}. Train it again on today's data"
            )
        return "no image, copy or group in common"


def read_seen(path: Path) -> pl.DataFrame:
    """Read a model's stored list of the images that it was trained and tuned on, with the schema STORED_SEEN.

    Release 0.1.0 stored no fingerprints and no splits, so those may be null.
    """
    return with_all_columns(pl.read_parquet(path, glob=False), STORED_SEEN)


def unlisted(model: str) -> pl.DataFrame:
    """Return a list of seen images which says only that those of `model`, as a reader would call it, are not known."""
    return with_all_columns(pl.DataFrame({"unlisted": [model]}), STORED_SEEN)


def unlisted_models(seen: pl.DataFrame) -> list[str]:
    """Return the teachers and parent models whose images are missing from a list of seen images."""
    return with_all_columns(seen, STORED_SEEN)["unlisted"].drop_nulls().unique(maintain_order=True).to_list()


def count_seen(seen: pl.DataFrame) -> int:
    """Return the number of images in a list of seen images. One that was used in two ways counts once."""
    return len(seen.drop_nulls("sha256").unique(SEEN.names()))


def count_without_group(seen: pl.DataFrame, dataset: Dataset) -> int:
    """Return how many seen images cannot be compared with the groups of `dataset`. It is 0 if that has none."""
    if not dataset.images["group"].count():
        return 0
    seen = with_all_columns(seen, SEEN)
    with_group = pl.concat([seen.select("sha256", "group"), dataset.images.select("sha256", "group")]).drop_nulls()
    return seen.drop_nulls("sha256").join(with_group, "sha256", how="anti")["sha256"].n_unique()


def learnt_from(seen: pl.DataFrame, ledger: pl.DataFrame) -> pl.DataFrame:
    """Return the seen images without those that were only tuned on. Where the list has no split, the ledger tells."""
    is_validation_in_ledger = file_hash().is_in(ledger.filter(split="val")["hash"].implode())
    return seen.filter(~(pl.col("split") == "val").fill_null(is_validation_in_ledger))


def ledger_of_version(provenance: Path) -> pl.DataFrame:
    """Return the ledger as it was when a version was registered, from that version's provenance folder."""
    return pl.concat([LEDGER.to_frame(), *map(read_ledger, sorted(provenance.glob("*.splits.csv")))])


def find_test_leakage(
    seen: pl.DataFrame,
    dataset: Dataset,
    ledger_now: pl.DataFrame | None = None,
    ledger_then: pl.DataFrame | None = None,
    *,
    split: str = "test",
) -> Leakage:
    """Return the test images of `dataset`, or those of another `split`, that the model has seen.

    A seen image that is no longer in the dataset is traced by its fingerprint. If `seen` has none for it, it is looked
    up in the project's ledger, `ledger_now`, and in the version's, `ledger_then`. Only `ledger_then` can tell which
    test images are newer than the model, so without it none is `unverified`.
    """
    ledgers = pl.concat([LEDGER.to_frame(), *(ledger for ledger in (ledger_now, ledger_then) if ledger is not None)])
    seen = with_all_columns(seen, SEEN).drop_nulls("sha256").select(*SEEN.names(), hash=file_hash())
    gone = seen.join(dataset.images, "sha256", how="anti")
    gone = gone.update(ledgers.drop_nulls("fingerprint").unique("hash").select("hash", "fingerprint"), on="hash")
    # With no fingerprint, a file of the same name is taken to be the same picture. With neither, the image is lost.
    untraced = gone.filter(pl.col("fingerprint").is_null())
    former = ledgers.join(untraced, "hash", how="semi").select("hash", stem=name_without_suffix())
    resaved = former.join(dataset.images.select(stem=name_without_suffix()), "stem", how="semi")
    lost = untraced.join(resaved, "hash", how="anti")

    recognised = dataset.images.filter(
        _is_among("sha256", seen)
        | match_fingerprints(dataset.images["fingerprint"], gone["fingerprint"]).is_not_null()
        | name_without_suffix().is_in(resaved["stem"].implode())
    )
    is_leaked = pl.any_horizontal(
        # An image may have got its group or its unit after the model saw it.
        *(_is_among(tie, recognised) for tie in ("copies", "sequence", "group", "unit")),
        *(_is_among(tie, seen) for tie in ("group", "unit")),
    )
    test = dataset.in_split(split).images
    leaked = test.filter(is_leaked)["name"].to_list()
    if ledger_then is None or lost.is_empty():
        return Leakage(leaked, [])
    is_newer = ~file_hash().is_in(ledger_then["hash"].implode())
    # A lost image cannot have come back as an image of another group.
    may_be_lost_image = pl.col("group").is_null() | lost["group"].has_nulls()
    return Leakage(leaked, test.filter(~is_leaked, is_newer, may_be_lost_image)["name"].to_list())


def _is_among(column: str, others: pl.DataFrame) -> pl.Expr:
    return pl.col(column).is_in(others[column].drop_nulls().implode()).fill_null(False)
