"""Copies a user's data into a project, tracks it, and writes its entry in params.yaml."""

import filecmp
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from threatscope.config.datasets import Batch, Ingest
from threatscope.config.params import Params, dumped, editable, load_params
from threatscope.config.section import Name, Section
from threatscope.data.formats.labels import CONFLICT
from threatscope.data.formats.tree import fold, list_files
from threatscope.data.ingest import describe
from threatscope.data.reading import Reading, batch_number, batch_of, read_folder
from threatscope.data.sample.marker import MARKER, is_untouched_sample
from threatscope.data.slices import wanted_attributes
from threatscope.data.sources import opened
from threatscope.errors import ThreatscopeError, UsageError
from threatscope.files import uninterrupted, write_whole
from threatscope.progress import shown
from threatscope.project.layout import Project
from threatscope.project.pipeline import dvc

GROUP_COLUMNS = ("group", "person", "person_id", "subject", "subject_id", "recording")
_OTHER_SECTIONS = ("validate", "split", "balance", "bootstrap", "denoise")
_SAMPLE_BUDGET = ("epochs", "lr", "image_size")


class _Named(Section):
    name: Name


@dataclass(frozen=True)
class Added:
    reading: Reading | None  # None if the dataset had these very files already.
    settings: Ingest
    new_classes: list[str]
    retuned: list[str]


def add(project: Project, name: str, source: str, options: dict[str, Any]) -> Added:
    """`options` are `ingest` settings. The project is changed only once the labels have been read."""
    _Named.parse({"name": name}, "add")
    params, raw = load_params(project.params), project.raw(name)
    replacing = (raw / MARKER).is_file()
    _refuse_loss(project, name, source, replacing)
    deliveries = _deliveries(raw) if raw.is_dir() and not replacing else {}
    before = params.datasets[name].ingest if name in params.datasets and not replacing else Ingest()
    if deliveries:
        before = before.model_copy(
            update={"classes": before.classes or read_folder(raw, before, project.show(raw)).classes}
        )
        _refuse_rereading(project, name, before, options)

    project.local.mkdir(parents=True, exist_ok=True)
    with opened(source, project.local) as folder, tempfile.TemporaryDirectory(dir=project.local) as scratch:
        draft = Path(scratch) / "draft"
        options = _copy(folder, draft, options)
        if any(_same_files(draft, files, raw / part) for part, files in deliveries.items()):
            added = Added(None, before, [], [])
        else:
            batch = f"added-{max(batch_number(f'{part}/') for part in deliveries) + 1:03}" if deliveries else ""
            reading, settings = _read(draft, source, before, options, batch)
            outgrown = _outgrown(raw, deliveries, before, reading)
            if grown := outgrown is not None:
                batch = outgrown or ""
                reading, settings = _read(draft, source, before, options, batch)
            document, retuned = _edited(project, name, settings.model_dump(exclude_defaults=True), replacing)
            with uninterrupted():
                if replacing or grown:
                    (raw / batch).rename(Path(scratch) / "replaced")
                if replacing:
                    project.ledger(name).unlink(missing_ok=True)
                (raw / batch).parent.mkdir(parents=True, exist_ok=True)
                draft.rename(raw / batch)
                write_whole(project.params, document)
            added = Added(reading, settings, (settings.classes or [])[len(before.classes or []) :], retuned)
    dvc(project, "add", "--quiet", project.show(raw))
    return added


def _refuse_loss(project: Project, name: str, source: str, replacing: bool) -> None:
    raw, given = project.raw(name), Path(source).resolve()
    if replacing and not is_untouched_sample(raw):
        raise ThreatscopeError(
            f"{project.show(raw)} is the sample, but its files were changed. "
            "Move your own out and delete it, or choose another name."
        )
    if not raw.exists() and project.raw(f"{name}.dvc").exists():
        raise ThreatscopeError(
            f"{project.show(raw)} is tracked, but not here. Run `dvc pull` first; "
            f"or, to start afresh, delete {project.show(raw)}.dvc and the dataset's entry in params.yaml."
        )
    if raw.resolve().is_relative_to(given) or given.is_relative_to(raw.resolve()):
        raise UsageError(f"{source} and {project.show(raw)} overlap. Give a folder outside the dataset.")


def _refuse_rereading(project: Project, name: str, before: Ingest, options: dict[str, Any]) -> None:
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


def _read(draft: Path, source: str, before: Ingest, options: dict[str, Any], batch: str) -> tuple[Reading, Ingest]:
    """The delivery's labels, and the dataset's settings with it. `batch` is empty for the first delivery."""
    own = {key: value for key, value in options.items() if key in Batch.model_fields}
    shared = before.model_dump(exclude=set(Batch.model_fields)) | {key: options[key] for key in options.keys() - own}
    shared["rename"] = before.rename | options.get("rename", {})
    for key in ("context", "slices"):
        shared[key] = list(dict.fromkeys(getattr(before, key) + options.get(key, [])))
    first = before.model_dump(include=set(Batch.model_fields)) | ({} if batch else own)
    alone = Ingest.parse(shared | (own if batch else first) | {"classes": None}, "add")
    reading = read_folder(draft, alone, source, whole=not batch)

    known = before.classes or []
    shared["classes"] = known + [found for found in reading.classes if fold(found) not in map(fold, known)]
    shared["context"] = describe(reading, alone.model_copy(update={"classes": shared["classes"]})).context
    if not batch:
        shared["group"] = shared["group"] or _evident_group(reading)
    elif own:
        shared["batches"][batch] = own
    settings = Ingest.parse(shared | first, "add")
    # A later delivery may lack a slice's column, but not its group's.
    wanted_attributes(reading, settings.model_copy(update={"slices": []} if batch else {}))
    return reading, settings


def _evident_group(reading: Reading) -> str | None:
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
    for name in shown(files, "Copying", len(files)):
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


def _deliveries(raw: Path) -> dict[str, list[str]]:
    parts: dict[str, list[str]] = {}
    for name in list_files(raw):
        batch = batch_of(name)
        parts.setdefault(batch, []).append(name.removeprefix(f"{batch}/"))
    return parts


def _same_files(draft: Path, files: list[str], part: Path) -> bool:
    return list_files(draft) == files and all(filecmp.cmp(draft / name, part / name, shallow=False) for name in files)


def _outgrown(raw: Path, deliveries: dict[str, list[str]], settings: Ingest, new: Reading) -> str | None:
    """The delivery that the new files are again, with more. Else each `add` of an inbox would keep it all again."""
    names = set(new.files)
    # The first delivery's folder holds the later ones, so it can be replaced only while it is alone.
    fitting = [batch for batch, files in deliveries.items() if (batch or len(deliveries) == 1) and names >= set(files)]
    entries = read_folder(raw, settings, new.shown_as).entries if fitting else {}
    for batch in reversed(fitting):
        old = {name.removeprefix(f"{batch}/"): entry for name, entry in entries.items() if batch_of(name) == batch}
        if all(
            name in new.entries
            and new.entries[name].labelled >= entry.labelled
            and filecmp.cmp(raw / batch / name, new.root / name, shallow=False)
            for name, entry in old.items()
        ):
            return batch
    return None


def _edited(project: Project, name: str, ingest: dict[str, Any], replacing: bool) -> tuple[bytes, list[str]]:
    """params.yaml with the entry, and the user's comments. Also the models that leave the sample's recipe."""
    document = editable(project.params)
    entry = document["datasets"].setdefault(
        name, CommentedMap(ingest=CommentedMap(), **{key: {} for key in _OTHER_SECTIONS})
    )
    section = entry["ingest"]
    section.fa.set_block_style()
    # Reset, not removed: a key's comments would go with it.
    for key, value in ({key: Ingest.model_fields[key].default for key in section} | ingest).items():
        section[key] = _on_one_line(value)

    retuned = []
    if replacing:
        entry.pop("terms", None)
        for model, settings in document["models"].items():
            train = settings["train"]
            if train["dataset"] == name and train.get("recipe") == "quick":
                train.update({"recipe": "tuned"} | {key: None for key in _SAMPLE_BUDGET if key in train})
                retuned.append(model)
    Params.parse(YAML(typ="safe").load(text := dumped(document)), "params.yaml, with this data added")
    return text, retuned


def _on_one_line(value: Any) -> Any:
    if not isinstance(value, list | dict):
        return value
    node = CommentedSeq(value) if isinstance(value, list) else CommentedMap(value)
    node.fa.set_flow_style()
    return node
