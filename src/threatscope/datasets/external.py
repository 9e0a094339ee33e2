"""Datasets outside any project, read and checked where they lie."""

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
from threatscope.datasets.validation.checks import stop_on_errors, validate
from threatscope.datasets.validation.expectations import run_directly


def read_dataset(source: str) -> Dataset:
    with open_source(source) as folder:
        return ingest(folder, Ingest(), source.rstrip("/"))


@contextmanager
def open_and_check(
    source: str, options: dict[str, Any], set_aside: Sequence[str] = ()
) -> Iterator[tuple[Path, Dataset]]:
    """The folder that holds the files meanwhile, and the dataset with its findings. `options` are `ingest`'s."""
    with open_source(source) as folder:
        yield folder, check_folder(folder, parse_ingest_options(folder, options), source.rstrip("/"), set_aside)


def parse_ingest_options(folder: Path, options: dict[str, Any]) -> Ingest:
    """A side table is looked for in `folder`, and then from the current folder."""
    if (table := options.get("table")) and not (folder / table).is_file() and Path(table).is_file():
        options = options | {"table": os.path.abspath(table)}  # noqa: PTH100
    return Ingest.parse(options, "Options")


def check_folder(folder: Path, settings: Ingest, shown_as: str, set_aside: Sequence[str] = ()) -> Dataset:
    """The dataset with its findings. The images that break a rule in `set_aside` are taken out of use."""
    dataset = ingest(folder, settings, shown_as)
    dataset, _ = validate(dataset, Validate(set_aside=SetAside(rules=list(set_aside))), run_directly)
    return dataset.with_findings(supplied_leaks(dataset))


def refuse_errors(dataset: Dataset) -> None:
    stop_on_errors(dataset, lambda rules: "pass " + " ".join(f"--set-aside {rule}" for rule in rules))
