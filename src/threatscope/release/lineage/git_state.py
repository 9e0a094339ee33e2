"""Where a version and a decision came from: the data it trained on, and what git holds of it."""

import getpass
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from threatscope.config.paths import ProjectPaths

MOST_CHANGED_FILES = 50


def current_user(project: ProjectPaths) -> str:
    return project.git("config", "user.email") or getpass.getuser()


def project_state(project: ProjectPaths) -> dict[str, Any]:
    """Git's HEAD, and whether any file differs from it. The record's own files do not count."""
    commit, paths = project.git("rev-parse", "HEAD"), ("--", ".", f":!{project.releases.name}")
    tracked = ("diff", "--name-only", "--relative", "HEAD") if commit else ("ls-files",)
    listings = project.git(*tracked, *paths), project.git("ls-files", "--others", "--exclude-standard", *paths)
    changed = sorted(line for listing in listings for line in (listing or "").splitlines())
    return {"commit": commit, "dirty": commit is None or bool(changed), "changed": changed[:MOST_CHANGED_FILES]}


def commit_matches(project: ProjectPaths, commit: str | None, model: str, provenance: Path) -> bool | None:
    """Whether `commit` holds the settings and the data that a version of `model` was made from.

    `provenance` is the folder that was registered with the version. None means that git cannot tell: there is no
    commit, or this clone lacks it.
    """
    if not re.fullmatch(r"[0-9a-f]{40,64}", commit or "") or project.git("cat-file", "-e", str(commit)) is None:
        return None

    def inputs(params_text: str | None, data_text: str | None) -> object:
        params, data = (YAML(typ="safe").load(text or "") for text in (params_text, data_text))
        settings = params["models"][model]
        return settings["train"], settings["package"], params["datasets"][settings["train"]["dataset"]], data

    try:
        data_file = next(provenance.glob("*.dvc"))
        paths = project.params, project.raw(data_file.name)
        registered = ((provenance / path.name).read_text(encoding="utf-8-sig") for path in paths)
        committed = (project.git("show", f"{commit}:./{project.relative(path)}") for path in paths)
        return inputs(*registered) == inputs(*committed)
    except (StopIteration, OSError, YAMLError, KeyError, TypeError):  # One side lacks the model, or the file.
        return False
