"""A worker's own folder: its copies of projects, and the DVC cache that they share between runs."""

import os
from pathlib import Path

from configobj import ConfigObj

from threatscope.config.paths import ProjectPaths

WORKSPACE = "THREATSCOPE_WORKSPACE"


def workspace() -> Path:
    return Path(os.environ.get(WORKSPACE) or Path(os.environ["YOLO_CONFIG_DIR"]) / "worker").resolve()


def use_shared_cache(project: ProjectPaths) -> None:
    settings = ConfigObj(encoding="utf-8")
    settings["core"] = {
        "no_scm": not (project.root / ".git").exists(),
        "site_cache_dir": str(project.root / ".dvc" / "tmp" / "site"),
    }
    settings["cache"] = {"dir": str(workspace() / "cache"), "type": "reflink,hardlink,copy"}
    with (project.root / ".dvc" / "config.local").open("wb") as file:
        settings.write(file)
