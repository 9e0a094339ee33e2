"""What Prefect's UI shows beside a stage's log: a table, and a link to the MLflow run."""

import html
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from prefect.artifacts import create_link_artifact, create_table_artifact

from threatscope.config.params import load_params
from threatscope.config.paths import ModelFolders, ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json
from threatscope.datasets.dataset import SPLITS, Dataset

_FIGURES = ("map50", "map50_95", "pd", "pfa", "images", "synthetic")


def show_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    cells = [
        {key: round(value, 4) if isinstance(value, float) else value for key, value in row.items()} for row in rows
    ]
    create_table_artifact(cells, description=html.escape(title))


def summarise(project: ProjectPaths, address: str, entry: Mapping[str, Any]) -> None:
    """`entry` is the stage's in dvc.lock."""
    stage, target = [*entry["cmd"].split()[2:], "", ""][:2]
    folders = {"train": project.model, "package": project.model, "evaluate": project.model, "trial": project.trial}
    outputs = [
        {"output": out["path"], "files": out.get("nfiles", 1), "bytes": out.get("size")} for out in entry["outs"]
    ]
    if stage in folders:
        show_table(address, _model_rows(stage, folders[stage](target)))
        _link(project, folders[stage](target))
    elif stage in ("split", "balance", "bootstrap"):
        parts = {name: Dataset.load(project.derived(target, stage)).in_split(name) for name in SPLITS}
        show_table(
            address, [{"split": k, "images": v.images["uses"].sum(), "boxes": len(v.boxes)} for k, v in parts.items()]
        )
    elif stage == "validate" and len(findings := Dataset.load(project.derived(target, stage)).findings):
        show_table(address, findings.group_by("severity", "rule", maintain_order=True).len("count").to_dicts())
    else:
        show_table(address, outputs)


def _model_rows(stage: str, folders: ModelFolders) -> list[dict[str, Any]]:
    if stage == "train":
        return [read_json(folders.run / "run.json")["results"]]
    if stage == "package":
        return read_json(folders.bundle / "variants.json")
    figures = read_json(folders.report / "metrics.json")
    return [{name: figures[name] for name in _FIGURES}]


def _link(project: ProjectPaths, folders: ModelFolders) -> None:
    from threatscope.release.registry.runs import run_url
    from threatscope.release.registry.store import Store

    store = Store(project, load_params(project.params).tracking)
    with suppress(ThreatscopeError), store.translate_errors():  # A link is not worth failing for.
        if page := run_url(store, read_json(folders.run / "run.json")["id"]):
            create_link_artifact(page, "The run", description=f"{folders.name} in MLflow")
