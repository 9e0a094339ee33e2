"""The files of one version: its bundle, and the provenance that was registered with it."""

import hashlib
import shutil
from pathlib import Path

BUNDLE = "bundle"
PROVENANCE = "provenance"


def copy_version(files: Path, folder: Path) -> None:
    """Copy a version's bundle and provenance into `folder`, without the read-only mode that DVC may have set."""
    for part in (BUNDLE, PROVENANCE):
        shutil.copytree(files / part, folder / part, copy_function=shutil.copyfile)


def file_hashes(folder: Path) -> dict[str, str]:
    """The SHA-256 of each file under `folder`, as `sha256sum` prints it, by its path in that folder."""
    hashes = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            hashes[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes
