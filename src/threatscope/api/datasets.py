"""Checks, converts and compares datasets where they lie. None of this needs a project."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Unpack

import polars as pl

from threatscope.api.options import ReadOptions, Source, ingest_settings
from threatscope.config.paths import ProjectPaths
from threatscope.core.display import Block, Displayable, Table
from threatscope.core.errors import UsageError, format_list
from threatscope.core.files import require_empty_folder, write_atomically
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.external import open_and_check, refuse_errors
from threatscope.datasets.summary import describe_dataset, describe_findings, summarise

EXAMPLES_OF_A_FINDING = 3
EXAMPLES_OF_A_CHANGE = 5


@dataclass(frozen=True, repr=False)
class DatasetCheck(Displayable):
    """A dataset as it was read, and everything that is wrong with it. The tables are Polars data frames."""

    _dataset: Dataset

    @property
    def passed(self) -> bool:
        """Whether the dataset has no errors. Warnings do not count."""
        return not self._dataset.list_findings("error")

    @property
    def images(self) -> pl.DataFrame:
        """One row for each image: its `name`, `width`, `height`, `group`, `unit`, and why it is `set_aside`, if so."""
        return self._dataset.images

    @property
    def boxes(self) -> pl.DataFrame:
        """One row for each box: its `image`, its `class`, and its corners in pixels of the upright image."""
        return self._dataset.boxes

    @property
    def findings(self) -> pl.DataFrame:
        """One row for each fault: its `rule`, `severity`, `file`, `line`, `image` and `message`."""
        return self._dataset.findings

    def as_json(self) -> dict[str, Any]:
        findings = [finding._asdict() for finding in self._dataset.list_findings()]
        return summarise(self._dataset) | {"format": self._dataset.info.read_as, "findings": findings}

    def blocks(self) -> list[Block]:
        summary = summarise(self._dataset)
        formats = ", ".join(self._dataset.info.read_as)
        findings = describe_findings(self._dataset.list_findings(), examples=EXAMPLES_OF_A_FINDING)
        return [
            f"{describe_dataset(self._dataset)}. Read as {formats}; {summary['clean']:,} images are clean.",
            "",
            Table(["Class", "Boxes"], summary["classes"].items()),
            "",
            *(findings or ["No findings."]),
        ]


def check(source: Source, *, report: Source | None = None, **options: Unpack[ReadOptions]) -> DatasetCheck:
    """Read and validate a dataset in any format, and look for duplicates and for leaks between its splits.

    `source` is a folder, a zip or an s3:// prefix, and is never written to. If `report` is given, an HTML report is
    written to that file. Faults in the data are findings of the result; they do not raise.
    """
    source = os.fspath(source)
    with open_and_check(source, ingest_settings(options)) as (folder, dataset):
        if report:
            _write_report(Path(report), source, folder, dataset)
    return DatasetCheck(dataset)


def _write_report(path: Path, title: str, folder: Path, dataset: Dataset) -> None:
    from threatscope.datasets.report import dataset_report
    from threatscope.io.images import decode, read_image_file

    page = dataset_report(title, dataset, lambda image: decode(read_image_file(folder / image["name"]), strict=False))
    write_atomically(path, page.encode())


def convert(
    source: Source,
    out: Source,
    to: Literal["coco", "yolo"],
    *,
    set_aside: Sequence[str] = (),
    **options: Unpack[ReadOptions],
) -> list[str]:
    """Write a dataset as COCO or YOLO into the new or empty folder `out`, and return lines that say what was written.

    Errors in the data raise ThreatscopeError, unless `set_aside` names their rules. Those images are then left out.
    """
    from threatscope.datasets.convert import convert as write_dataset

    settings = ingest_settings(options)
    source = os.fspath(source)
    out = Path(out)
    require_empty_folder(out)
    if out.resolve().is_relative_to(Path(source).resolve()):
        raise UsageError(f"{out} is inside {source}, which is never written to. Give a folder elsewhere.")
    with open_and_check(source, settings, set_aside) as (folder, dataset):
        refuse_errors(dataset)
        notes = write_dataset(dataset, folder, out, to)
    return [f"Wrote {out} as {to}: {describe_dataset(dataset)}.", *describe_findings(dataset.list_findings()), *notes]


@dataclass(frozen=True, repr=False)
class DatasetDiff(Displayable):
    """What changed between two versions of a dataset."""

    changes: dict[str, Any]  # The images by their kind of change, and the changes to `classes` and `context`.

    def as_json(self) -> dict[str, Any]:
        return self.changes

    def blocks(self) -> list[Block]:
        lines: list[Block] = []
        for kind, images in self.changes.items():
            if images and kind not in ("classes", "context"):
                examples = format_list(map(_describe_changed_image, images), EXAMPLES_OF_A_CHANGE)
                lines.append(f"{kind.replace('_', ' ')} ({len(images):,}): {examples}")
        for name, counts in self.changes["classes"].items():
            lines.append(f"class {name}: {counts['was']:,} boxes, now {counts['now']:,}")
        if context := self.changes.get("context"):
            lines.append(f"context: {format_list(context['was'])}, now {format_list(context['now'])}")
        return lines or ["No differences."]


def diff(old: Source, new: Source | None = None) -> DatasetDiff:
    """Compare two versions of a dataset.

    Each is a folder or a zip. In a project it may also be NAME@REVISION, or NAME for the project's data as it is.
    Without `new`, a NAME@REVISION is compared with NAME.
    """
    from threatscope.datasets.diff import diff as find_changes

    old = os.fspath(old)
    if new is None and "@" not in old:
        raise UsageError("Give two versions, such as `diff xray@HEAD xray` or `diff OLD_FOLDER NEW_FOLDER`.")
    old_dataset = _read_version(old)
    new_dataset = _read_version(os.fspath(new)) if new else _read_from_project(old.partition("@")[0])
    return DatasetDiff(find_changes(old_dataset, new_dataset))


def _read_version(version: str) -> Dataset:
    from threatscope.datasets.external import read_dataset

    # A revision may hold a slash, as `origin/main` does, but a dataset's name cannot.
    is_path = Path(version).exists() or "/" in version.partition("@")[0]
    return read_dataset(version) if is_path else _read_from_project(version)


def _read_from_project(version: str) -> Dataset:
    from threatscope.pipeline.project.opening import prepare_for_work
    from threatscope.pipeline.project.revisions import dataset_at

    paths = ProjectPaths.current()
    params = prepare_for_work(paths)
    name, _, revision = version.partition("@")
    params.dataset(name)
    return dataset_at(paths, name, revision or None)


def _describe_changed_image(image: str | dict[str, str]) -> str:
    return image if isinstance(image, str) else f"{image['image']} (was {image['was']})"
