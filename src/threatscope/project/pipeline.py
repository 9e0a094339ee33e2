"""The project's DVC pipeline: its graph, what is stale in it, and running it."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from threatscope.errors import ThreatscopeError
from threatscope.project.layout import Project


@contextmanager
def repository(project: Project) -> Iterator[Any]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(str(project.root)) as repo:
            yield repo
    except DvcException as error:
        raise ThreatscopeError(f"DVC: {error}") from None


def graph(project: Project) -> dict[str, list[str]]:
    """Each stage of the project's own dvc.yaml, with those that it waits for."""
    with repository(project) as repo:
        edges = repo.index.graph
        own = [stage for stage in edges if Path(stage.path) == project.root / "dvc.yaml"]
        return {stage.name: sorted(before.name for before in edges.successors(stage) if before in own) for stage in own}


def stale_stages(project: Project, *targets: str) -> list[str]:
    """The stages, among the targets and all that they need, whose inputs or outputs have changed."""
    with repository(project) as repo:
        wanted = [f"{project.root / 'dvc.yaml'}:{target}" for target in targets] or [str(project.root / "dvc.yaml")]
        return [name.rpartition("dvc.yaml:")[2] for name in repo.status(targets=wanted, with_deps=True)]


def dvc_command(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "dvc", *arguments]


def stage_environment() -> dict[str, str]:
    """Stages call `threatscope` by name, which must be this installation even if it is not activated."""
    return os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])}


def dvc(project: Project, *arguments: str) -> None:
    """DVC prints to standard error here, because standard output is kept for results."""
    if subprocess.run(
        dvc_command(*arguments), cwd=project.root, env=stage_environment(), stdout=2, check=False
    ).returncode:
        raise ThreatscopeError(f"`dvc {' '.join(arguments)}` failed, for the reason above.")
