"""Reads a new delivery, and works out the dataset's `ingest` settings with it.

Some settings, the fields of `Batch`, belong to one delivery. The others hold for all of a dataset's deliveries.
"""

from pathlib import Path
from typing import Any

from threatscope.config.datasets import Batch, Ingest
from threatscope.config.names import fold
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.formats.labels import CONFLICT
from threatscope.datasets.ingestion.ingest import dataset_info
from threatscope.datasets.ingestion.raw_dataset import RawDataset, read_folder
from threatscope.datasets.slices import wanted_attributes

GROUP_COLUMNS = ("group", "person", "person_id", "subject", "subject_id", "recording")
_FEWEST_GROUPS = 3  # One for each split.


def read_delivery(
    draft: Path, source: str, before: Ingest, options: dict[str, Any], batch: str
) -> tuple[RawDataset, Ingest]:
    """Return the labels in the folder `draft`, and the dataset's settings once that is its delivery `batch`.

    `batch` is empty for the first delivery, whose own settings lie at the top of `ingest` and not under `batches`.
    """
    is_first = not batch
    delivery_options = {key: value for key, value in options.items() if key in Batch.model_fields}
    shared = _shared_settings(before, options)
    for_delivery = Ingest.parse(shared | delivery_options | {"classes": None}, "add")
    labels = read_folder(draft, for_delivery, source, whole=is_first)

    known_classes = before.classes or []
    new_classes = [name for name in labels.classes if fold(name) not in map(fold, known_classes)]
    shared["classes"] = known_classes + new_classes
    shared["context"] = dataset_info(labels, for_delivery.model_copy(update={"classes": shared["classes"]})).context
    if is_first:
        shared["group"] = shared["group"] or _evident_group(labels)
    elif delivery_options:
        shared["batches"][batch] = delivery_options
    else:
        shared["batches"].pop(batch, None)
    of_first_delivery = delivery_options if is_first else before.model_dump(include=set(Batch.model_fields))
    settings = Ingest.parse(shared | of_first_delivery, "add")
    # This raises for a missing column. A later delivery may lack a slice's column, but not its group's.
    wanted_attributes(labels, settings if is_first else settings.model_copy(update={"slices": []}))
    return labels, settings


def refuse_changed_meaning(project: ProjectPaths, name: str, before: Ingest, options: dict[str, Any]) -> None:
    """Raise if an option that holds for all deliveries would change what the dataset's earlier ones mean."""
    keys = ["group", "unit", "pattern"]
    changed = [key for key in keys if key in options and options[key] != getattr(before, key)]
    renames = {fold(old): new for old, new in before.rename.items()}
    names_in_use = {"*", *renames, *map(fold, before.classes or [])}
    if "*" in renames and options.get("rename"):  # Only the labels themselves tell which names the star has covered.
        without_renames = before.model_copy(update={"rename": {}, "classes": None, "context": []})
        names_in_use |= set(map(fold, read_folder(project.raw(name), without_renames, name).classes))
    for old, new in options.get("rename", {}).items():
        if fold(old) in names_in_use and renames.get(fold(old)) != new:
            changed.append(f"rename of {old}")
    if changed:
        raise ThreatscopeError(
            f"This {changed[0]} would also apply to the images that {name} has already. "
            f"If you mean that, set it in datasets.{name}.ingest in params.yaml; if not, correct the new labels."
        )


def _shared_settings(before: Ingest, options: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that hold for all deliveries. Renames, context classes and slices add to the earlier ones."""
    shared = before.model_dump(exclude=set(Batch.model_fields))
    shared |= {key: value for key, value in options.items() if key not in Batch.model_fields}
    shared["rename"] = before.rename | options.get("rename", {})
    shared["context"] = list(dict.fromkeys(before.context + options.get("context", [])))
    shared["slices"] = list(dict.fromkeys(before.slices + options.get("slices", [])))
    return shared


def _evident_group(labels: RawDataset) -> str | None:
    """Find a column that plainly says whose images they are. Ignoring it would put one person in several splits."""
    entries = [entry for entry in labels.entries.values() if entry.labelled]
    for column in GROUP_COLUMNS:
        values = {entry.attributes.get(column) for entry in entries}
        if len(values) >= _FEWEST_GROUPS and not values & {None, CONFLICT}:
            return column
    return None
