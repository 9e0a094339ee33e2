"""What git can tell of a version's and a decision's lineage: who made it, at which commit, and what was uncommitted."""

import getpass
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from threatscope.config.paths import ProjectPaths
from threatscope.release.version_files import USER_CODE

MAX_CHANGED_FILES = 50  # That an entry lists.


def current_user(project: ProjectPaths) -> str:
    """Return the user's e-mail address as git knows it, or else the login name. Nothing verifies either."""
    return project.git("config", "user.email") or getpass.getuser()


def project_state(project: ProjectPaths) -> dict[str, Any]:
    """Return git's HEAD as `commit`, whether the project is `dirty`, and the first files that have `changed`.

    The record's own files do not count. Before the first commit, every file has changed.
    """
    commit = project.git("rev-parse", "HEAD")
    outside_releases = ("--", ".", f":!{project.releases.name}")
    if commit:
        modified = project.git("diff", "--name-only", "--relative", "HEAD", *outside_releases)
    else:
        modified = project.git("ls-files", *outside_releases)
    untracked = project.git("ls-files", "--others", "--exclude-standard", *outside_releases)
    changed = sorted((modified or "").splitlines() + (untracked or "").splitlines())
    return {"commit": commit, "dirty": commit is None or bool(changed), "changed": changed[:MAX_CHANGED_FILES]}


def commit_matches(project: ProjectPaths, commit: str | None, model: str, provenance: Path) -> bool | None:
    """Return whether `commit` holds the settings and the data that a version of `model` was made from.

    `provenance` is the folder that was registered with the version. None means that git cannot tell: there is no
    commit, or this clone lacks it.
    """
    # The commit comes from a tag in MLflow, so it is checked before it reaches git's command line.
    if commit is None or not re.fullmatch(r"[0-9a-f]{40,64}", commit):
        return None
    if project.git("cat-file", "-e", commit) is None:
        return None
    dvc_file = next(provenance.glob("*.dvc"), None)
    if dvc_file is None:
        return False
    committed_params = project.git("show", f"{commit}:./{project.relative(project.params)}")
    committed_data = project.git("show", f"{commit}:./{project.relative(project.raw(dvc_file.name))}")
    try:
        registered_params = (provenance / project.params.name).read_text(encoding="utf-8-sig")
        registered = _training_inputs(model, registered_params, dvc_file.read_text(encoding="utf-8-sig"))
        committed = _training_inputs(model, committed_params or "", committed_data or "")
    except (OSError, YAMLError, KeyError, TypeError):  # One side lacks the model, or the file.
        return False
    return registered == committed and _commit_holds_files(project, commit, provenance / USER_CODE)


def _commit_holds_files(project: ProjectPaths, commit: str, folder: Path) -> bool:
    """Return whether each file under `folder` is the same in `commit`, at the same path from the project's root."""
    for file in filter(Path.is_file, folder.rglob("*")):
        path = file.relative_to(folder).as_posix()
        if project.git("rev-parse", f"{commit}:./{path}") != project.git("hash-object", f"--path={path}", str(file)):
            return False
    return True


def _training_inputs(model: str, params_text: str, dvc_text: str) -> dict[str, Any]:
    """Return what a model's bundle depends on, from the texts of params.yaml and of its raw data's .dvc file."""
    params = YAML(typ="safe").load(params_text)
    settings = params["models"][model]
    return {
        "train": settings["train"],
        "package": settings["package"],
        "dataset": params["datasets"][settings["train"]["dataset"]],
        "raw data": YAML(typ="safe").load(dvc_text),
    }
