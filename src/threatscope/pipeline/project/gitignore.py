"""Keeps the pipeline's outputs, which hold the scans, out of git.

DVC has git ignore an output only once its stage has succeeded, and takes that back when a later stage fails.
So the project's own .gitignore names the folders of outputs.
"""

import logging
import subprocess
from pathlib import Path

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import format_list
from threatscope.pipeline.dvc import ignore_in_git, repository

logger = logging.getLogger(__name__)

HEADING = "# The pipeline's outputs, which DVC holds. Some are copies of the scans."
OUTPUTS = ("/data/derived/", "/runs/", "/models/", "/reports/", "/studies/*/runs/")
_RAW = "/data/raw/*/"  # Each dataset gets its own line in data/raw/.gitignore, from `add` or from DVC.


def ignore_outputs(project: ProjectPaths) -> None:
    """Add the pipeline's output folders to the project's .gitignore, where they are missing."""
    if not (project.root / ".git").exists():
        return
    path = project.root / ".gitignore"
    present = [line.strip() for line in path.read_bytes().splitlines()] if path.is_file() else []
    missing = [pattern for pattern in OUTPUTS if pattern.encode() not in present]
    if missing:
        with path.open("a", encoding="utf-8") as file:
            file.write("\n".join(["", HEADING, *missing, ""]))


def ignore_folder(project: ProjectPaths, folder: Path) -> None:
    """Have git ignore a folder of the user's scans, if it lies inside the project."""
    root = project.root.resolve()
    if (root / ".git").exists() and root in folder.resolve().parents:
        with repository(project) as repo:
            ignore_in_git(repo, project.root / folder.resolve().relative_to(root))


def untrack_outputs(project: ProjectPaths) -> None:
    """Take the files that DVC should hold out of git's index, or DVC refuses to record those. They stay on disk."""
    if not (project.root / ".git").exists():
        return
    pathspecs = [f"{pattern.lstrip('/')}*" for pattern in (*OUTPUTS, _RAW)]
    listed = _git(project, "ls-files", "-z", "--", *pathspecs, ":(exclude)*/.gitignore").stdout
    if not listed:
        return
    with repository(project) as repo:
        outputs = {project.relative(Path(out.fs_path)) for out in repo.index.outs if out.use_cache}
        owners = {name: _output_of(name, outputs) for name in listed.split("\0")[:-1]}
        tracked = {name: output for name, output in owners.items() if output}
        folders = sorted(set(tracked.values()))
        for folder in folders:
            ignore_in_git(repo, project.root / folder)
    if not tracked:
        return
    removal = _git(project, "update-index", "--force-remove", "-z", "--stdin", stdin="\0".join([*tracked, ""]))
    if removal.returncode:
        logger.warning(f"git holds files that belong to DVC. Run `git rm -r --cached {' '.join(folders)}`, and commit.")
        return
    logger.warning(
        f"git held {len(tracked):,} files of {format_list(folders, 4)}, which belong to DVC and may be scans. "
        "They were taken out of its index: commit that. Any commit that has them still does, so before you push, "
        "remove them from the history, for instance with `git filter-repo --invert-paths --path FOLDER`."
    )


def _output_of(name: str, outputs: set[str]) -> str | None:
    """Return the DVC output that is the file `name` or that holds it, if there is one."""
    path = Path(name)
    return next((place.as_posix() for place in (path, *path.parents) if place.as_posix() in outputs), None)


def _git(project: ProjectPaths, *arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["git", *arguments],
        cwd=project.root,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        check=False,
    )
