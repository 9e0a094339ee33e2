"""Copies a user's data into a project, tracks it, and writes its entry in params.yaml."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from threatscope.config.datasets import Batch, Ingest
from threatscope.config.names import fold
from threatscope.config.params import Params, dump_yaml, load_params, read_editable_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.core.files import write_atomically
from threatscope.core.progress import with_progress
from threatscope.core.settings import Name, Section
from threatscope.datasets.formats.file_tree import list_files
from threatscope.datasets.formats.labels import CONFLICT
from threatscope.datasets.ingestion.ingest import dataset_info
from threatscope.datasets.ingestion.raw_dataset import RawDataset, delivery_number, read_folder
from threatscope.datasets.ingestion.sources import open_source
from threatscope.datasets.sample.marker import MARKER, is_untouched_sample
from threatscope.datasets.slices import wanted_attributes
from threatscope.pipeline.dvc import track
from threatscope.pipeline.project.gitignore import untrack_outputs
from threatscope.pipeline.project.replacing import (
    Deliveries,
    deliveries_in,
    entries_of,
    identical_delivery,
    is_overruled,
    later_than,
    loses_nothing,
    replaceable,
)
from threatscope.pipeline.project.transaction import changing, transaction

GROUP_COLUMNS = ("group", "person", "person_id", "subject", "subject_id", "recording")
_OTHER_SECTIONS = ("validate", "split", "balance", "bootstrap", "denoise")
_SAMPLE_BUDGET = ("epochs", "lr", "image_size")


class _Named(Section):
    name: Name


@dataclass(frozen=True)
class Added:
    reading: RawDataset | None  # None if the dataset had these very files already.
    settings: Ingest
    new_classes: list[str]
    retuned: list[str]  # The models that left the sample's recipe.


def add(project: ProjectPaths, name: str, source: str, options: dict[str, Any]) -> Added:
    """`options` are `ingest` settings. The data, its DVC file and params.yaml change together, or not at all."""
    _Named.parse({"name": name}, "add")
    with transaction(project) as work:
        params, raw = load_params(project.params), project.raw(name)
        is_sample = (raw / MARKER).is_file()
        _refuse_loss(project, name, source, is_sample)
        deliveries = deliveries_in(raw) if raw.is_dir() and not is_sample else {}
        has_entry = name in params.datasets
        before = params.datasets[name].ingest if has_entry and not is_sample else Ingest()
        if deliveries and has_entry:
            classes = before.classes or read_folder(raw, before, project.relative(raw)).classes
            before = before.model_copy(update={"classes": classes})
            _refuse_rereading(project, name, before, options)
        with open_source(source, work.folder) as folder:
            options = _copy(folder, work.draft, options)
        untrack_outputs(project)

        same = identical_delivery(raw, deliveries, work.draft)
        if same is not None and has_entry:
            if not _corrects_later(raw, deliveries, same, before, project.relative(raw)):
                return _add_again(project, name, same, before, options)
            options = before.batch(same).model_dump(include=set(Batch.model_fields), exclude_defaults=True) | options
            deliveries = later_than(same, deliveries)
        if deliveries and not has_entry and (same is None or len(deliveries) > 1):
            raise ThreatscopeError(
                f"{project.relative(raw)} holds other files, and params.yaml has no entry that says how to read them. "
                "Move them out of the project and `add` them first, or choose another name."
            )
        batch, reading, settings = _place(raw, deliveries if has_entry else {}, work.draft, source, before, options)
        retuned = _edited(project, name, settings, is_sample)[1]
        work.commit(name, batch, lambda: _edited(project, name, settings, is_sample)[0], drop_ledger=is_sample)
    return Added(reading, settings, (settings.classes or [])[len(before.classes or []) :], retuned)


def _corrects_later(raw: Path, deliveries: Deliveries, batch: str, settings: Ingest, shown_as: str) -> bool:
    """Whether files that the dataset has already, as its `batch`, come again to correct a later delivery."""
    if not later_than(batch, deliveries):
        return False
    dataset = read_folder(raw, settings, shown_as)
    again = RawDataset(raw / batch, shown_as, entries_of(dataset, batch))
    return is_overruled(dataset, deliveries, batch, again, settings.context)


def _add_again(project: ProjectPaths, name: str, batch: str, before: Ingest, options: dict[str, Any]) -> Added:
    """The dataset has the files already, as its `batch`. Only what is said of their labels can change."""
    with changing(project) as repo:
        track(repo, project.raw(name))
        if options.get("labels") in (None, before.batch(batch).labels):
            return Added(None, before, [], [])
        changed = before.batch(batch).model_copy(update={"labels": options["labels"]})
        update = {"batches": before.batches | {batch: changed}} if batch else {"labels": changed.labels}
        settings = before.model_copy(update=update)
        write_atomically(project.params, _edited(project, name, settings, is_sample=False)[0])
    return Added(None, settings, [], [])


def _place(
    raw: Path, deliveries: Deliveries, draft: Path, source: str, before: Ingest, options: dict[str, Any]
) -> tuple[str, RawDataset, Ingest]:
    """The delivery's folder in the dataset, its labels, and the dataset's settings with it.

    It takes the place of an earlier delivery if that loses or hides nothing, and gets the next number otherwise.
    """
    candidates = replaceable(deliveries, draft)
    dataset = read_folder(raw, before, source) if candidates else None
    for batch in candidates:
        earlier = before.batch(batch)
        # Whether unlabelled images are clean, and who made the labels, must be said anew of new images.
        inherited = earlier.model_dump(include={"format", "table"}, exclude_defaults=True)
        with suppress(ThreatscopeError):  # If it cannot be read as that delivery was, it is another one.
            reading, settings = _read(draft, source, before, inherited | options, batch)
            if (
                dataset
                and settings.batch(batch).labels == earlier.labels
                and loses_nothing(dataset, batch, reading)
                and not is_overruled(dataset, deliveries, batch, reading, settings.context)
            ):
                return batch, reading, settings
    if not deliveries:  # The user may have written the entry before adding any data.
        given = before.model_dump(include=set(Batch.model_fields), exclude_defaults=True) | options
        return "", *_read(draft, source, before, given, "")
    batch = f"added-{max(delivery_number(f'{part}/') for part in deliveries) + 1:03}"
    return batch, *_read(draft, source, before, options, batch)


def _refuse_loss(project: ProjectPaths, name: str, source: str, is_sample: bool) -> None:
    raw, given = project.raw(name), Path(source).resolve()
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
    if raw.resolve().is_relative_to(given) or given.is_relative_to(raw.resolve()):
        raise UsageError(f"{source} and {project.relative(raw)} overlap. Give a folder outside the dataset.")


def _refuse_rereading(project: ProjectPaths, name: str, before: Ingest, options: dict[str, Any]) -> None:
    """These settings hold for all deliveries, so an option must not quietly change what the earlier ones mean."""
    changed = [
        key for key in ("group", "unit", "pattern") if options.get(key, getattr(before, key)) != getattr(before, key)
    ]
    renames = {fold(old): new for old, new in before.rename.items()}
    taken = {"*", *renames, *map(fold, before.classes or [])}
    if "*" in renames and options.get("rename"):  # The names that it covers are in the labels alone.
        as_given = before.model_copy(update={"rename": {}, "classes": None, "context": []})
        taken |= set(map(fold, read_folder(project.raw(name), as_given, name).classes))
    changed += [
        f"rename of {old}"
        for old, new in options.get("rename", {}).items()
        if fold(old) in taken and renames.get(fold(old)) != new
    ]
    if changed:
        raise ThreatscopeError(
            f"This {changed[0]} would also apply to the images that {name} has already. "
            f"If you mean that, set it in datasets.{name}.ingest in params.yaml; if not, correct the new labels."
        )


def _read(draft: Path, source: str, before: Ingest, options: dict[str, Any], batch: str) -> tuple[RawDataset, Ingest]:
    """The delivery's labels, and the dataset's settings with it. `batch` is empty for the first delivery."""
    own = {key: value for key, value in options.items() if key in Batch.model_fields}
    shared = before.model_dump(exclude=set(Batch.model_fields)) | {key: options[key] for key in options.keys() - own}
    shared["rename"] = before.rename | options.get("rename", {})
    for key in ("context", "slices"):
        shared[key] = list(dict.fromkeys(getattr(before, key) + options.get(key, [])))
    first = before.model_dump(include=set(Batch.model_fields)) if batch else own
    alone = Ingest.parse(shared | (own if batch else first) | {"classes": None}, "add")
    reading = read_folder(draft, alone, source, whole=not batch)

    known = before.classes or []
    shared["classes"] = known + [found for found in reading.classes if fold(found) not in map(fold, known)]
    shared["context"] = dataset_info(reading, alone.model_copy(update={"classes": shared["classes"]})).context
    if not batch:
        shared["group"] = shared["group"] or _evident_group(reading)
    elif own:
        shared["batches"][batch] = own
    else:
        shared["batches"].pop(batch, None)
    settings = Ingest.parse(shared | first, "add")
    # A later delivery may lack a slice's column, but not its group's.
    wanted_attributes(reading, settings.model_copy(update={"slices": []} if batch else {}))
    return reading, settings


def _evident_group(reading: RawDataset) -> str | None:
    """A column that plainly says whose images they are. Ignoring it would put one person in several splits."""
    entries = [entry for entry in reading.entries.values() if entry.labelled]
    for column in GROUP_COLUMNS:
        values = {entry.attributes.get(column) for entry in entries}
        if len(values) >= 3 and not values & {None, CONFLICT}:
            return column
    return None


def _copy(folder: Path, draft: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Copy the files, and a side table that lies elsewhere. Returns the options, with the table's new path."""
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


def _edited(project: ProjectPaths, name: str, ingest: Ingest, is_sample: bool) -> tuple[bytes, list[str]]:
    """params.yaml with the entry, and the user's comments. Also the models that leave the sample's recipe."""
    document = read_editable_yaml(project.params)
    entry = document["datasets"].setdefault(
        name, CommentedMap(ingest=CommentedMap(), **{key: {} for key in _OTHER_SECTIONS})
    )
    section = entry["ingest"]
    section.fa.set_block_style()
    # Reset, not removed: a key's comments would go with it.
    defaults = {key: Ingest.model_fields[key].default for key in section}
    for key, value in (defaults | ingest.model_dump(exclude_defaults=True)).items():
        section[key] = _on_one_line(value)

    retuned = []
    if is_sample:
        entry.pop("terms", None)
        for model, settings in document["models"].items():
            train = settings["train"]
            if train["dataset"] == name and train.get("recipe") == "quick":
                train.update({"recipe": "tuned"} | {key: None for key in _SAMPLE_BUDGET if key in train})
                retuned.append(model)
    Params.parse(YAML(typ="safe").load(text := dump_yaml(document)), "params.yaml, with this data added")
    return text, retuned


def _on_one_line(value: Any) -> Any:
    if not isinstance(value, list | dict):
        return value
    node = CommentedSeq(value) if isinstance(value, list) else CommentedMap(value)
    node.fa.set_flow_style()
    return node
