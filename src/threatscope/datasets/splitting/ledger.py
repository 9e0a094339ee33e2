"""Reads and writes the ledger, which records the split of every image that a dataset has ever had.

The ledger is a CSV file beside the raw data. It is kept in git, and only ever grows.
"""

from pathlib import Path

import polars as pl

from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically
from threatscope.datasets.dataset import SPLITS, with_all_columns
from threatscope.datasets.splitting.duplicates.fingerprint import PATTERN

LEDGER = pl.Schema(dict.fromkeys(["name", "hash", "group", "unit", "split", "fingerprint"], pl.String))
_FORMULA = r"^([=+\-@'])"  # A spreadsheet would run a cell that starts so. The apostrophe escapes itself.
_TEXT = ["name", "group", "unit"]


def file_hash() -> pl.Expr:
    """Return an expression for the ledger's `hash` of an image: the start of its `sha256`."""
    return pl.col("sha256").str.head(16)


def name_without_suffix() -> pl.Expr:
    """Return an expression for the part of an image's `name` that survives saving it in another format."""
    return pl.col("name").str.replace(r"\.[^./]*$", "")


def read_ledger(path: Path) -> pl.DataFrame:
    """Return the ledger as a table with the schema LEDGER. It is empty if the file does not exist.

    Release 0.1.0 wrote no fingerprints. They are null until `split` meets those images again.
    """
    if not path.is_file():
        return LEDGER.to_frame()
    try:
        ledger = _read_rows(path.read_bytes())
        ledger = with_all_columns(ledger, pl.Schema({"fingerprint": pl.String})).select(LEDGER.names())
    except pl.exceptions.PolarsError:
        ledger = None
    if ledger is None or not _is_sound(ledger):
        raise ThreatscopeError(f"{path} is damaged. Restore it from git, and keep both sides' rows if a merge did it.")
    return ledger.with_columns(pl.col(_TEXT).str.strip_prefix("'"))


def write_ledger(path: Path, ledger: pl.DataFrame) -> None:
    """Write the ledger atomically, sorted so that git shows only the rows that are new."""
    rows = ledger.sort("name", "hash").with_columns(pl.col(_TEXT).str.replace(_FORMULA, "'$1"))
    write_atomically(path, rows.write_csv().encode())


def _read_rows(content: bytes) -> pl.DataFrame:
    """Parse the CSV. An editor or a spreadsheet may have changed line ends, quoted empty cells or left blank lines."""
    rows = pl.read_csv(content, infer_schema=False, eol_char="\n" if b"\n" in content else "\r")
    return rows.with_columns(pl.all().replace("", None)).filter(pl.any_horizontal(pl.all().is_not_null()))


def _is_sound(ledger: pl.DataFrame) -> bool:
    """Return whether every row has a hash, a known split, and a fingerprint that is well formed or absent."""
    has_split = pl.col("split").is_in(SPLITS).fill_null(False)
    has_valid_fingerprint = pl.col("fingerprint").str.contains(PATTERN).fill_null(True)
    return ledger.select((has_split & has_valid_fingerprint & pl.col("hash").is_not_null()).all()).item()
