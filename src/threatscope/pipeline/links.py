"""Symbolic links, which let DVC watch files that lie outside a project."""

import os
from pathlib import Path


def write_link(path: Path, target: Path | None) -> None:
    """Make `path` a link to `target`, or a small placeholder file if `target` is None. The change is atomic."""
    current_target = path.readlink() if path.is_symlink() else None
    if path.exists() and current_target == target:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    if target:
        draft.symlink_to(target)
    else:
        draft.write_text("none\n")
    draft.replace(path)
