"""The memory of splits: a text file beside the raw data, kept in git, that only ever grows."""

from pathlib import Path

import polars as pl

from threatscope.data.dataset import SPLITS
from threatscope.errors import ThreatscopeError
from threatscope.files import write_whole

LEDGER = pl.Schema(dict.fromkeys(["name", "hash", "group", "unit", "split"], pl.String))
_FORMULA = r"^([=+\-@'])"  # A spreadsheet would run a cell that starts so. The apostrophe escapes itself.
_TEXT = ["name", "group", "unit"]


def read_ledger(path: Path) -> pl.DataFrame:
    if not path.is_file():
        return LEDGER.to_frame()
    try:
        ledger = pl.read_csv(path.read_bytes(), infer_schema=False).select(LEDGER.names())
    except pl.exceptions.PolarsError:
        ledger = None
    if ledger is None or not ledger["split"].is_in(SPLITS).fill_null(False).all() or ledger["hash"].has_nulls():
        raise ThreatscopeError(f"{path} is damaged. Restore it from git, and keep both sides' rows if a merge did it.")
    return ledger.with_columns(pl.col(_TEXT).str.strip_prefix("'"))


def write_ledger(path: Path, ledger: pl.DataFrame) -> None:
    rows = ledger.sort("name", "hash").with_columns(pl.col(_TEXT).str.replace(_FORMULA, "'$1"))
    write_whole(path, rows.write_csv().encode())
