"""A worker's own folder. It holds the worker's copies of projects, and the DVC cache that they share between runs."""

import os
from pathlib import Path

from configobj import ConfigObj

from threatscope.config.paths import ProjectPaths
from threatscope.core.environment import cache_folder

WORKSPACE_VARIABLE = "THREATSCOPE_WORKSPACE"


def workspace() -> Path:
    """Return the folder that was given to `team worker`, or else `worker` in threatscope's cache folder."""
    if folder := os.environ.get(WORKSPACE_VARIABLE):
        return Path(folder).resolve()
    return (cache_folder() / "worker").resolve()


def use_shared_cache(project: ProjectPaths) -> None:
    """Make a worker's copy of a project use the worker's DVC cache, so that data is downloaded only once."""
    settings = ConfigObj(encoding="utf-8")
    settings["core"] = {
        "no_scm": not (project.root / ".git").exists(),
        "site_cache_dir": str(project.root / ".dvc" / "tmp" / "site"),
    }
    settings["cache"] = {"dir": str(workspace() / "cache"), "type": "reflink,hardlink,copy"}
    with (project.root / ".dvc" / "config.local").open("wb") as file:
        settings.write(file)
