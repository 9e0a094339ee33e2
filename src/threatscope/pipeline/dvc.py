"""The project's DVC pipeline: its graph, what is stale in it, and running it."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError


@contextmanager
def repository(project: ProjectPaths, **options: Any) -> Iterator[Any]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(str(project.root), **options) as repo:
            yield repo
    except DvcException as error:
        raise ThreatscopeError(f"DVC: {error}") from None


@contextmanager
def locked_repository(project: ProjectPaths) -> Iterator[Any]:
    """No other `dvc` command can change the project during the block."""
    from dvc.repo import lock_repo

    with repository(project) as repo, lock_repo(repo):
        yield repo


def ignore_in_git(repo: Any, path: Path) -> None:
    """Write the line that `dvc add` would. Unlike that one, it stays if a later step fails."""
    if not repo.config["core"].get("no_scm"):
        repo.scm.ignore(str(path))


def track(repo: Any, *paths: Path) -> None:
    """`dvc add`, in this process: a child would outlive a kill, and write its file after the change was undone."""
    repo.scm_context.quiet = True
    repo.add([str(path) for path in paths])


def stage_at(repo: Any, project: ProjectPaths, address: str) -> Any:
    return repo.stage.get_target(dvc_target(project, address))


def ignore_stage_outputs(stage: Any) -> None:
    """DVC has git ignore a stage's outputs when it runs the stage, but not when it pulls them."""
    with stage.repo.scm_context(quiet=True):
        for out in (out for out in stage.outs if out.use_cache):
            Path(out.fs_path).parent.mkdir(parents=True, exist_ok=True)
            out.ignore()


def dvc_target(project: ProjectPaths, address: str) -> str:
    """DVC takes paths from the current folder, which need not be the project."""
    in_file = ":" in address or address.endswith((".dvc", "dvc.yaml"))
    return str(project.root / (address if in_file else f"dvc.yaml:{address}"))


def is_stale(project: ProjectPaths, address: str) -> bool:
    with repository(project) as repo:
        return bool(repo.status(targets=[dvc_target(project, address)]))


def recorded_outputs(project: ProjectPaths) -> list[str]:
    """What `dvc pull` can fetch: the outputs that have been made at some time, and that git does not hold."""
    with repository(project) as repo:
        return [project.relative(Path(out.fs_path)) for out in repo.index.outs if out.use_cache and out.hash_info]


def stale_stages(project: ProjectPaths, *targets: str) -> list[str]:
    """The stages, among the targets and all that they need, whose inputs or outputs have changed."""
    with repository(project) as repo:
        wanted = [dvc_target(project, target) for target in targets or ["dvc.yaml"]]
        return [name.rpartition("dvc.yaml:")[2] for name in repo.status(targets=wanted, with_deps=True)]


def dvc_command(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "dvc", *arguments]


def stage_environment() -> dict[str, str]:
    """Stages call `threatscope` by name, which must be this installation even if it is not activated."""
    return os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])}


def dvc(project: ProjectPaths, *arguments: str) -> None:
    """DVC prints to standard error here, because standard output is kept for results."""
    if subprocess.run(
        dvc_command(*arguments), cwd=project.root, env=stage_environment(), stdout=2, check=False
    ).returncode:
        raise ThreatscopeError(f"`dvc {' '.join(arguments)}` failed, for the reason above.")
