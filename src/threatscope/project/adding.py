"""Copies a user's data into a project, tracks it, and writes its entry in params.yaml."""

import filecmp
import io
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from threatscope.config.datasets import Batch, Ingest
from threatscope.config.params import Params, load_params
from threatscope.config.section import Name, Section
from threatscope.data.formats.tree import fold, list_files
from threatscope.data.ingest import describe
from threatscope.data.reading import Reading, batch_of, read_folder
from threatscope.data.sample.marker import MARKER, is_untouched_sample
from threatscope.data.slices import wanted_attributes
from threatscope.data.sources import opened
from threatscope.errors import ThreatscopeError, UsageError
from threatscope.files import write_whole
from threatscope.progress import shown
from threatscope.project.layout import Project
from threatscope.project.pipeline import dvc

_OTHER_SECTIONS = ("validate", "split", "balance", "bootstrap", "denoise")
_SAMPLE_BUDGET = ("epochs", "lr", "image_size")


class _Named(Section):
    name: Name


@dataclass(frozen=True)
class Added:
    reading: Reading | None  # None if the dataset had these very files already.
    new_classes: list[str]
    retuned: list[str]


def add(project: Project, name: str, source: str, options: dict[str, Any]) -> Added:
    """`options` are `ingest` settings. The project is changed only once the labels have been read."""
    _Named.parse({"name": name}, "add")
    params, raw = load_params(project.params), project.raw(name)
    replacing = (raw / MARKER).is_file()
    if replacing and not is_untouched_sample(raw):
        raise ThreatscopeError(
            f"{project.show(raw)} is the sample, but its files were changed. Move your own out and delete it, or choose another name."
        )
    if not raw.exists() and project.raw(f"{name}.dvc").exists():
        raise ThreatscopeError(
            f"{project.show(raw)} is tracked, but not here. Run `dvc pull` first, so that none of it is lost."
        )
    extending = raw.is_dir() and not replacing and any(raw.iterdir())
    if raw.resolve().is_relative_to(Path(source).resolve()) or Path(source).resolve().is_relative_to(
        raw.resolve()
    ):
        raise UsageError(f"{source} and {project.show(raw)} overlap. Give a folder outside the dataset.")

    project.local.mkdir(parents=True, exist_ok=True)
    with opened(source, project.local) as folder, tempfile.TemporaryDirectory(dir=project.local) as scratch:
        draft = Path(scratch) / "draft"
        options = _copy(folder, draft, options)
        before = params.datasets[name].ingest if extending and name in params.datasets else Ingest()
        shared = before.model_dump(exclude={*Batch.model_fields, "batches"}, exclude_defaults=True)
        merged = shared | options | {"rename": before.rename | options.get("rename", {})}
        merged["context"] = list(dict.fromkeys(before.context + options.get("context", [])))
        # A later delivery may lack classes that the dataset's settings name.
        reading = read_folder(
            draft, Ingest.parse(merged | {"classes": None}, "add"), source, whole=not extending
        )
        known = before.classes or (read_folder(raw, before, project.show(raw)).classes if extending else [])
        new_classes = [found for found in reading.classes if fold(found) not in map(fold, known)]
        merged["classes"] = known + new_classes
        merged["context"] = describe(reading, Ingest.model_construct(**merged)).context
        wanted_attributes(
            reading, Ingest.parse(merged, "add").model_copy(update={"slices": []} if extending else {})
        )

        if extending and any(_same_files(draft, files, part) for part, files in _deliveries(raw).items()):
            return Added(None, [], [])
        target = raw / f"added-{len(_deliveries(raw)) + 1:03}" if extending else raw
        if extending:
            own = {key: merged.pop(key) for key in Batch.model_fields if key in merged}
            batches = before.model_dump(exclude_defaults=True).get("batches", {}) | (
                {target.name: own} if own else {}
            )
            merged |= before.model_dump(include=set(Batch.model_fields), exclude_defaults=True) | {
                "batches": batches
            }
        document, retuned = _edited(
            project, name, {key: value for key, value in merged.items() if value}, replacing
        )

        if replacing:
            raw.rename(Path(scratch) / "sample")
            project.ledger(name).unlink(missing_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(target)
        write_whole(project.params, document)
    dvc(project, "add", "--quiet", project.show(raw))
    return Added(reading, new_classes, retuned)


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


def _deliveries(raw: Path) -> dict[Path, list[str]]:
    parts: dict[Path, list[str]] = {}
    for name in list_files(raw):
        batch = batch_of(name)
        parts.setdefault(raw / batch, []).append(name.removeprefix(f"{batch}/"))
    return parts


def _same_files(draft: Path, files: list[str], part: Path) -> bool:
    return list_files(draft) == files and all(
        filecmp.cmp(draft / name, part / name, shallow=False) for name in files
    )


def _edited(project: Project, name: str, ingest: dict[str, Any], replacing: bool) -> tuple[bytes, list[str]]:
    """params.yaml with the entry, and the user's comments. Also the models that leave the sample's recipe."""
    yaml = YAML()
    yaml.width = 200
    yaml.representer.add_representer(
        type(None), lambda out, _: out.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    document = yaml.load(project.params.read_text(encoding="utf-8-sig"))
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
    text = io.BytesIO()
    yaml.dump(document, text)
    Params.parse(YAML(typ="safe").load(text.getvalue()), "params.yaml, with this data added")
    return text.getvalue(), retuned


def _on_one_line(value: Any) -> Any:
    if not isinstance(value, list | dict):
        return value
    node = CommentedSeq(value) if isinstance(value, list) else CommentedMap(value)
    node.fa.set_flow_style()
    return node
