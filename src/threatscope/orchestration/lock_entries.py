"""Reads and writes one stage's entry in dvc.lock. That entry is how a worker's result comes back to the project."""

from pathlib import Path
from typing import Any

from threatscope.config.paths import ProjectPaths
from threatscope.pipeline.dvc import ignore_stage_outputs, repository, stage_at


def read_lock_entry(project: ProjectPaths, address: str) -> dict[str, Any]:
    """Return the stage's entry in dvc.lock: its `cmd`, and the hashes of its `deps` and `outs`."""
    from dvc.stage.serialize import to_single_stage_lockfile

    with repository(project) as repo:
        return to_single_stage_lockfile(stage_at(repo, project, address))


def write_lock_entry(project: ProjectPaths, address: str, entry: dict[str, Any]) -> None:
    """Record a stage in dvc.lock as if it had run here, so that `dvc pull` fetches its outputs.

    DVC's run cache could do the same, but on a miss it would silently train on this machine.
    """
    from dvc.utils.serialize import modify_yaml

    with repository(project) as repo:
        stage = stage_at(repo, project, address)
        with modify_yaml(Path(stage.path).with_suffix(".lock")) as lock:
            lock.setdefault("schema", "2.0")
            lock.setdefault("stages", {})[stage.name] = entry
        ignore_stage_outputs(stage)
