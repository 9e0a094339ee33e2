"""The files of one version: its bundle, and its provenance, which is all that it takes to judge and rebuild it."""

import hashlib
import shutil
from pathlib import Path

# The two subfolders of a version's folder, in MLflow, in releases/ and in an audit.
BUNDLE = "bundle"
PROVENANCE = "provenance"

USER_CODE = "user-code"  # In the provenance: the files of the user's own parts, by their paths in the project.
SEEN_FILE = "seen.parquet"  # In the provenance: the images that the version was trained and tuned on.
TEACHING_FILE = "teaching.json"  # In the provenance: the tags that name its teacher and its unlabelled images, if any.
SHORT_HASH_LENGTH = 12  # The hex digits of a hash that folders' names, tags and messages use.


def copy_version(files: Path, folder: Path) -> None:
    """Copy the bundle and provenance in `files` into `folder`, without the read-only mode that DVC may have set."""
    for part in (BUNDLE, PROVENANCE):
        shutil.copytree(files / part, folder / part, copy_function=shutil.copyfile)


def file_hashes(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file under `folder`, as `sha256sum` prints it, by its path in that folder."""
    hashes = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            hashes[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def short_hash(sha256: str | None) -> str:
    """Return the start of a hash, which is enough to tell a model's bundles apart."""
    return str(sha256)[:SHORT_HASH_LENGTH]
