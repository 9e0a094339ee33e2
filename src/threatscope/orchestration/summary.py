"""What Prefect's UI shows beside a stage's log: a table of its results, and a link to its MLflow run."""

import html
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from prefect.artifacts import create_link_artifact, create_table_artifact

from threatscope.config.params import load_params
from threatscope.config.paths import ModelFolders, ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json

DECIMALS = 4
_TEST_FIGURES = ("map50", "map50_95", "pd", "pfa", "images", "synthetic")

Rows = list[dict[str, Any]]


def show_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Show a table among the artifacts of the current run in Prefect's UI. Each row maps headings to values."""
    create_table_artifact([_round_floats(row) for row in rows], description=html.escape(title))


def show_stage_summary(project: ProjectPaths, address: str, lock_entry: Mapping[str, Any]) -> None:
    """Show a table of what a stage has made. A stage with no figures of its own, such as a user's, lists its files."""
    name, target = _parse_command(lock_entry["cmd"])
    if name in ("train", "package", "evaluate", "trial"):
        folders = project.trial(target) if name == "trial" else project.model(target)
        show_table(address, _model_rows(name, folders))
        _show_mlflow_link(project, folders)
    elif name in ("split", "balance", "bootstrap"):
        show_table(address, _split_rows(project, target, name))
    elif name == "validate":
        show_table(address, _finding_rows(project, target) or _output_rows(lock_entry))
    else:
        show_table(address, _output_rows(lock_entry))


def _round_floats(row: Mapping[str, Any]) -> dict[str, Any]:
    return {heading: round(value, DECIMALS) if isinstance(value, float) else value for heading, value in row.items()}


def _parse_command(command: str | list[str]) -> tuple[str, str]:
    """Return NAME and TARGET of `threatscope stage NAME TARGET`, or two empty strings for any other command."""
    words = command.split() if isinstance(command, str) else []  # DVC also takes a list of commands.
    match words:
        case ["threatscope", "stage", name, target]:
            return name, target
    return "", ""


def _output_rows(lock_entry: Mapping[str, Any]) -> Rows:
    return [
        {"output": output["path"], "files": output.get("nfiles", 1), "bytes": output.get("size")}
        for output in lock_entry.get("outs", [])
    ]


def _split_rows(project: ProjectPaths, dataset_name: str, stage_name: str) -> Rows:
    """Count the images and boxes of each split. An image that resampling repeats counts each time."""
    from threatscope.datasets.dataset import SPLITS, Dataset

    dataset = Dataset.load(project.derived(dataset_name, stage_name))
    rows = []
    for split in SPLITS:
        part = dataset.in_split(split)
        rows.append({"split": split, "images": part.images["uses"].sum(), "boxes": len(part.boxes)})
    return rows


def _finding_rows(project: ProjectPaths, dataset_name: str) -> Rows:
    """Count what validation found, by severity and rule."""
    from threatscope.datasets.dataset import Dataset

    findings = Dataset.load(project.derived(dataset_name, "validate")).findings
    if findings.is_empty():
        return []
    return findings.group_by("severity", "rule", maintain_order=True).len("count").to_dicts()


def _model_rows(stage_name: str, folders: ModelFolders) -> Rows:
    if stage_name == "train":
        return [read_json(folders.run / "run.json")["results"]]
    if stage_name == "package":
        return read_json(folders.bundle / "variants.json")
    figures = read_json(folders.report / "metrics.json")
    return [{name: figures[name] for name in _TEST_FIGURES}]


def _show_mlflow_link(project: ProjectPaths, folders: ModelFolders) -> None:
    from threatscope.release.registry.runs import run_url
    from threatscope.release.registry.store import Store

    store = Store(project, load_params(project.params).tracking)
    with suppress(ThreatscopeError), store.translate_errors():  # A link is not worth failing the stage for.
        if url := run_url(store, read_json(folders.run / "run.json")["id"]):
            create_link_artifact(url, "The run", description=f"{folders.name} in MLflow")
