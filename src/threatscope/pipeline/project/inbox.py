"""A folder or an `s3://` prefix where new data arrives. Its listing tells whether anything has, without a download."""

import hashlib
from pathlib import Path

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import UsageError
from threatscope.datasets.formats.file_tree import list_files
from threatscope.datasets.sample.marker import MARKER
from threatscope.io import s3


def inbox_fingerprint(source: str) -> str | None:
    """None while it is empty."""
    if s3.is_address(source):
        files = [(one.name, one.size, one.modified) for one in s3.list_objects(source)]
    elif Path(source).is_absolute() and Path(source).is_dir():
        facts = {name: (Path(source) / name).stat() for name in list_files(Path(source))}
        files = [(name, own.st_size, own.st_mtime) for name, own in facts.items()]
    else:
        raise UsageError(f"{source} is no folder on this worker. Give an absolute path, or an s3:// prefix.")
    return hashlib.sha256(repr((source, files)).encode()).hexdigest() if files else None


def refuse_replacing_sample(project: ProjectPaths, dataset: str) -> None:
    """Real data replaces a sample and its settings. Which column is the person, and which class, only a user knows."""
    settings = load_params(project.params).dataset(dataset).ingest
    if (project.raw(dataset) / MARKER).is_file() and (settings.group or settings.context):
        raise UsageError(
            f"{dataset} is still the sample. Add the first delivery yourself, with `threatscope add --group --context`."
        )


def was_added(project: ProjectPaths, dataset: str, mark: str) -> bool:
    path = _record(project, dataset)
    return path.is_file() and mark in path.read_text().split()


def record_added(project: ProjectPaths, dataset: str, mark: str) -> None:
    with _record(project, dataset).open("a") as file:
        print(mark, file=file)


def _record(project: ProjectPaths, dataset: str) -> Path:
    return project.raw(f"{dataset}.taken")
