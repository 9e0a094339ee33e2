"""Tells whether an inbox, a folder or an `s3://` prefix where data arrives, has anything new, without a download."""

import hashlib
from pathlib import Path

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import UsageError
from threatscope.datasets.formats.file_tree import list_files
from threatscope.datasets.sample.marker import MARKER
from threatscope.io import s3


def inbox_fingerprint(source: str) -> str | None:
    """Return a hash of the names, sizes and times of an inbox's files, or None while the inbox is empty."""
    if s3.is_address(source):
        files = [(file.name, file.size, file.modified) for file in s3.list_objects(source)]
    elif Path(source).is_absolute() and Path(source).is_dir():
        statuses = {name: (Path(source) / name).stat() for name in list_files(Path(source))}
        files = [(name, status.st_size, status.st_mtime) for name, status in statuses.items()]
    else:
        raise UsageError(f"{source} is no folder on this worker. Give an absolute path, or an s3:// prefix.")
    return hashlib.sha256(repr((source, files)).encode()).hexdigest() if files else None


def refuse_replacing_sample(project: ProjectPaths, dataset: str) -> None:
    """Raise if an inbox would replace a sample that has groups or context classes.

    Real data replaces the sample's settings too. Only a user knows which column and which class name the person.
    """
    settings = load_params(project.params).dataset(dataset).ingest
    if (project.raw(dataset) / MARKER).is_file() and (settings.group or settings.context):
        raise UsageError(
            f"{dataset} is still the sample. Add the first delivery yourself, with `threatscope add --group --context`."
        )


def was_added(project: ProjectPaths, dataset: str, fingerprint: str) -> bool:
    """Say whether the inbox was added to the dataset when it had this fingerprint."""
    path = _added_fingerprints_file(project, dataset)
    return path.is_file() and fingerprint in path.read_text().split()


def record_added(project: ProjectPaths, dataset: str, fingerprint: str) -> None:
    """Record that the inbox has been added to the dataset with this fingerprint."""
    with _added_fingerprints_file(project, dataset).open("a") as file:
        file.write(f"{fingerprint}\n")


def _added_fingerprints_file(project: ProjectPaths, dataset: str) -> Path:
    return project.raw(f"{dataset}.taken")
