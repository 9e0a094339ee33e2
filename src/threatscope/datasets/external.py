"""Reads and checks a dataset that belongs to no project, for `check`, `convert`, `evaluate` and `diff`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from threatscope.config.datasets import Ingest, SetAside, Validate
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.ingestion.ingest import ingest
from threatscope.datasets.ingestion.sources import open_source
from threatscope.datasets.splitting.split import supplied_leaks
from threatscope.datasets.validation.checks import stop_on_errors, validate_quickly


def read_dataset(source: str) -> Dataset:
    """Read a folder, a zip or an `s3://` prefix with the default settings, and do not validate it."""
    with open_source(source) as folder:
        return ingest(folder, Ingest(), source.rstrip("/"))


@contextmanager
def open_and_check(
    source: str, options: dict[str, Any], set_aside: Sequence[str] = ()
) -> Iterator[tuple[Path, Dataset]]:
    """Yield the folder that holds the source's files, and the validated dataset.

    A zip or an `s3://` prefix is fetched to a temporary folder, which is deleted on exit. `options` are the `ingest`
    settings, and `set_aside` names rules whose images are taken out of use.
    """
    with open_source(source) as folder:
        yield folder, check_folder(folder, parse_ingest_options(folder, options), source.rstrip("/"), set_aside)


def parse_ingest_options(folder: Path, options: dict[str, Any]) -> Ingest:
    """Return the options as settings. A side table is looked for in `folder`, and then from the current folder."""
    table = options.get("table")
    if table and not (folder / table).is_file() and Path(table).is_file():
        options = options | {"table": os.path.abspath(table)}  # noqa: PTH100
    return Ingest.parse(options, "Options")


def check_folder(folder: Path, settings: Ingest, shown_as: str, set_aside: Sequence[str] = ()) -> Dataset:
    """Read and validate a folder, and report leaks between its supplied splits.

    `shown_as` is the folder's name in messages. Images that break a rule in `set_aside` are taken out of use.
    """
    dataset = ingest(folder, settings, shown_as)
    dataset = validate_quickly(dataset, Validate(set_aside=SetAside(rules=list(set_aside))))
    return dataset.with_findings(supplied_leaks(dataset))


def refuse_errors(dataset: Dataset) -> None:
    """Raise ThreatscopeError if the dataset has errors, and name the `--set-aside` options that skip them."""
    stop_on_errors(dataset, lambda rules: "pass " + " ".join(f"--set-aside {rule}" for rule in rules))
