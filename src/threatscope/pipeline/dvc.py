"""Calls DVC for a project: tracks files, asks which stages are stale, and runs the pipeline."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError

_STANDARD_ERROR = 2  # The file descriptor. `sys.stderr` may have been replaced by an object that has none.


@contextmanager
def repository(project: ProjectPaths, **options: Any) -> Iterator[Any]:
    """Open DVC's repository in this process. DVC's errors in the block become ThreatscopeError."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(str(project.root), **options) as repo:
            yield repo
    except DvcException as error:
        raise ThreatscopeError(f"DVC: {error}") from None


@contextmanager
def locked_repository(project: ProjectPaths) -> Iterator[Any]:
    """Open DVC's repository, and keep other `dvc` commands from changing the project during the block."""
    from dvc.repo import lock_repo

    with repository(project) as repo, lock_repo(repo):
        yield repo


def ignore_in_git(repo: Any, path: Path) -> None:
    """Add a path to .gitignore, as `dvc add` would. Unlike DVC's own line, this one stays if a later step fails."""
    if not repo.config["core"].get("no_scm"):
        repo.scm.ignore(str(path))


def track(repo: Any, *paths: Path) -> None:
    """Run `dvc add` in this process. A child would outlive a kill, and write its file after the change was undone."""
    repo.scm_context.quiet = True
    repo.add([str(path) for path in paths])


def stage_at(repo: Any, project: ProjectPaths, address: str) -> Any:
    """Return DVC's object for the stage at an address such as `train@gema`."""
    return repo.stage.get_target(dvc_target(project, address))


def ignore_stage_outputs(stage: Any) -> None:
    """Have git ignore a stage's outputs. DVC does that when it runs the stage, but not when it pulls them."""
    with stage.repo.scm_context(quiet=True):
        for output in stage.outs:
            if output.use_cache:
                Path(output.fs_path).parent.mkdir(parents=True, exist_ok=True)
                output.ignore()


def dvc_target(project: ProjectPaths, address: str) -> str:
    """Return a stage's address with an absolute path, because DVC takes paths from the current folder."""
    in_file = ":" in address or address.endswith((".dvc", "dvc.yaml"))
    return str(project.root / (address if in_file else f"dvc.yaml:{address}"))


def is_stale(project: ProjectPaths, address: str) -> bool:
    """Say whether a stage's own inputs or outputs have changed. Earlier stages are not looked at."""
    with repository(project) as repo:
        return bool(repo.status(targets=[dvc_target(project, address)]))


def recorded_outputs(project: ProjectPaths) -> list[str]:
    """Return what `dvc pull` can fetch: the outputs that have been made at some time, and that git does not hold."""
    with repository(project) as repo:
        return [project.relative(Path(out.fs_path)) for out in repo.index.outs if out.use_cache and out.hash_info]


def stale_stages(project: ProjectPaths, *targets: str) -> list[str]:
    """Return the stages whose inputs or outputs have changed, among the targets and all that those need."""
    with repository(project) as repo:
        wanted = [dvc_target(project, target) for target in targets or ["dvc.yaml"]]
        return [name.rpartition("dvc.yaml:")[2] for name in repo.status(targets=wanted, with_deps=True)]


def dvc_command(*arguments: str) -> list[str]:
    """Return the command line that runs the DVC of this installation."""
    return [sys.executable, "-m", "dvc", *arguments]


def stage_environment() -> dict[str, str]:
    """Return the environment in which a stage's `threatscope` is this installation, even if that is not activated."""
    return os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])}


def dvc(project: ProjectPaths, *arguments: str) -> None:
    """Run a `dvc` command in the project. It prints to standard error, because standard output is kept for results."""
    command = dvc_command(*arguments)
    process = subprocess.run(command, cwd=project.root, env=stage_environment(), stdout=_STANDARD_ERROR, check=False)
    if process.returncode:
        raise ThreatscopeError(f"`dvc {' '.join(arguments)}` failed, for the reason above.")
