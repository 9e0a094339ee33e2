"""Copies a user's data into a project, tracks it, and writes its entry in params.yaml."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from threatscope.config.datasets import Batch, Ingest
from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.core.files import write_atomically
from threatscope.core.progress import with_progress
from threatscope.core.settings import Name, Section
from threatscope.datasets.formats.file_tree import list_files
from threatscope.datasets.ingestion.raw_dataset import RawDataset, delivery_number, read_folder
from threatscope.datasets.ingestion.sources import open_source
from threatscope.datasets.kinds import recognise_kind_of_files
from threatscope.datasets.sample.marker import MARKER, is_untouched_sample
from threatscope.pipeline.dvc import track
from threatscope.pipeline.project.dataset_entry import params_with_dataset
from threatscope.pipeline.project.delivery_settings import read_delivery, refuse_changed_meaning
from threatscope.pipeline.project.gitignore import untrack_outputs
from threatscope.pipeline.project.model_entry import BestModel
from threatscope.pipeline.project.replacing import (
    Deliveries,
    deliveries_after,
    delivery_labels,
    find_identical_delivery,
    is_overruled,
    list_deliveries,
    loses_nothing,
    replaceable_deliveries,
)
from threatscope.pipeline.project.transaction import exclusive_repository, transaction


class _Named(Section):
    """Checks a dataset's name by the rule of params.yaml."""

    name: Name


@dataclass(frozen=True)
class Added:
    """What `add` did: the new delivery's labels, the dataset's settings with it, and what changed in params.yaml."""

    reading: RawDataset | None  # None if the dataset had these very files already.
    settings: Ingest
    new_classes: list[str]
    retuned: list[str]  # The models that left the sample's recipe.
    best_model: BestModel | None = None


def add(project: ProjectPaths, name: str, source: str, options: dict[str, Any], best_start: bool) -> Added:
    """Add the folder, archive or S3 prefix `source` to the dataset `name`. `options` are `ingest` settings.

    Real data takes the place of a sample. The data, its DVC file and params.yaml change together, or not at all.
    With `best_start`, a dataset's first delivery also brings a model with the best start for its kind of image.
    """
    _Named.parse({"name": name}, "add")
    with transaction(project) as work:
        params = load_params(project.params)
        raw = project.raw(name)
        is_sample = (raw / MARKER).is_file()
        _refuse_loss(project, name, source, is_sample)
        deliveries = list_deliveries(raw) if raw.is_dir() and not is_sample else {}
        has_entry = name in params.datasets
        before = params.datasets[name].ingest if has_entry and not is_sample else Ingest()
        if deliveries and has_entry:
            classes = before.classes or read_folder(raw, before, project.relative(raw)).classes
            before = before.model_copy(update={"classes": classes})
            refuse_changed_meaning(project, name, before, options)
        with open_source(source, work.folder) as folder:
            options = _copy_delivery(folder, work.draft, options)
        untrack_outputs(project)

        identical = find_identical_delivery(raw, deliveries, work.draft)
        if identical is not None and has_entry:
            if not _corrects_later_delivery(raw, deliveries, identical, before, project.relative(raw)):
                return _add_again(project, name, identical, before, options)
            options = (
                before.batch(identical).model_dump(include=set(Batch.model_fields), exclude_defaults=True) | options
            )
            deliveries = deliveries_after(identical, deliveries)
        if deliveries and not has_entry and (identical is None or len(deliveries) > 1):
            raise ThreatscopeError(
                f"{project.relative(raw)} holds other files, and params.yaml has no entry that says how to read them. "
                "Move them out of the project and `add` them first, or choose another name."
            )
        earlier_deliveries = deliveries if has_entry else {}
        batch, labels, settings = _place_delivery(raw, earlier_deliveries, work.draft, source, before, options)
        kind = None
        if best_start and not earlier_deliveries:
            images = [labels.root / image for image, entry in labels.entries.items() if not entry.set_aside]
            kind = recognise_kind_of_files(images, settings.window)
        edit_params = partial(params_with_dataset, project, name, settings, is_sample, kind)
        edited = edit_params()
        work.commit(name, batch, lambda: edit_params().content, drop_ledger=is_sample)
    new_classes = (settings.classes or [])[len(before.classes or []) :]
    return Added(labels, settings, new_classes, edited.retuned, edited.best_model)


def _corrects_later_delivery(raw: Path, deliveries: Deliveries, batch: str, settings: Ingest, shown_as: str) -> bool:
    """Say whether the files of the delivery `batch`, when they come again, correct a later delivery."""
    if not deliveries_after(batch, deliveries):
        return False
    dataset = read_folder(raw, settings, shown_as)
    again = RawDataset(raw / batch, shown_as, delivery_labels(dataset, batch))
    return is_overruled(dataset, deliveries, batch, again, settings.context)


def _add_again(project: ProjectPaths, name: str, batch: str, before: Ingest, options: dict[str, Any]) -> Added:
    """Handle files that the dataset has already, as its delivery `batch`. Only the `labels` option can change."""
    with exclusive_repository(project) as repo:
        track(repo, project.raw(name))
        if options.get("labels") in (None, before.batch(batch).labels):
            return Added(None, before, [], [])
        changed = before.batch(batch).model_copy(update={"labels": options["labels"]})
        update = {"batches": before.batches | {batch: changed}} if batch else {"labels": changed.labels}
        settings = before.model_copy(update=update)
        write_atomically(project.params, params_with_dataset(project, name, settings, replaces_sample=False).content)
    return Added(None, settings, [], [])


def _place_delivery(
    raw: Path, deliveries: Deliveries, draft: Path, source: str, before: Ingest, options: dict[str, Any]
) -> tuple[str, RawDataset, Ingest]:
    """Return the new delivery's folder in the dataset, its labels, and the dataset's settings with it.

    The delivery replaces an earlier one if that loses or hides nothing, and gets the next number otherwise.
    """
    candidates = replaceable_deliveries(deliveries, draft)
    dataset = read_folder(raw, before, source) if candidates else None
    for batch in candidates:
        earlier = before.batch(batch)
        # Whether unlabelled images are clean, and who made the labels, must be said anew of new images.
        inherited = earlier.model_dump(include={"format", "table"}, exclude_defaults=True)
        with suppress(ThreatscopeError):  # If it cannot be read as that delivery was, it is another one.
            labels, settings = read_delivery(draft, source, before, inherited | options, batch)
            if (
                dataset
                and settings.batch(batch).labels == earlier.labels
                and loses_nothing(dataset, batch, labels)
                and not is_overruled(dataset, deliveries, batch, labels, settings.context)
            ):
                return batch, labels, settings
    if deliveries:
        last_number = max(delivery_number(f"{folder}/") for folder in deliveries)
        batch = f"added-{last_number + 1:03}"
    else:
        batch = ""
        # The user may have written the entry before adding any data.
        options = before.model_dump(include=set(Batch.model_fields), exclude_defaults=True) | options
    labels, settings = read_delivery(draft, source, before, options, batch)
    return batch, labels, settings


def _refuse_loss(project: ProjectPaths, name: str, source: str, is_sample: bool) -> None:
    """Raise if adding could overwrite the user's files, or drop tracked data that has not been pulled."""
    raw = project.raw(name)
    source_path = Path(source).resolve()
    if is_sample and not is_untouched_sample(raw):
        raise ThreatscopeError(
            f"{project.relative(raw)} is the sample, but its files were changed. "
            "Move your own out and delete it, or choose another name."
        )
    if not raw.exists() and project.raw(f"{name}.dvc").exists():
        raise ThreatscopeError(
            f"{project.relative(raw)} is tracked, but not here. Run `dvc pull` first; "
            f"or, to start afresh, delete {project.relative(raw)}.dvc and the dataset's entry in params.yaml."
        )
    if raw.resolve().is_relative_to(source_path) or source_path.is_relative_to(raw.resolve()):
        raise UsageError(f"{source} and {project.relative(raw)} overlap. Give a folder outside the dataset.")


def _copy_delivery(folder: Path, draft: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Copy the files into `draft`, with a side table that lies elsewhere. Return the options for the copy."""
    files = list_files(folder)
    for name in with_progress(files, "Copying", len(files)):
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, draft / name)
    draft.mkdir(exist_ok=True)
    table = options.get("table")
    if not table or table in files:
        return options
    if not Path(table).is_file():
        raise UsageError(f"The table {table} does not exist.")
    if Path(table).resolve().is_relative_to(folder.resolve()):
        return options | {"table": Path(table).resolve().relative_to(folder.resolve()).as_posix()}
    inside = f"side-{Path(table).name}"
    shutil.copyfile(table, draft / inside)
    return options | {"table": inside}
