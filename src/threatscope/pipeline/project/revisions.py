"""Loads a project's dataset as it is now, or as it was at a git revision.

The stored split tables are used only if they were made from that version's raw data and settings. Otherwise the
raw data is read afresh, and nothing is written to the project.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from threatscope.config.datasets import DatasetSettings
from threatscope.config.params import load_params, read_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.ingestion.ingest import ingest
from threatscope.datasets.splitting.ledger import read_ledger
from threatscope.datasets.splitting.split import split
from threatscope.datasets.validation.checks import validate_quickly
from threatscope.pipeline.dvc import stale_stages

logger = logging.getLogger(__name__)

_STAGES = ("ingest", "validate", "split")


def dataset_at(project: ProjectPaths, name: str, revision: str | None) -> Dataset:
    """Return a dataset with its splits, at a git revision or, for None, as it is in the working folder.

    A revision's files come from git, and from DVC's cache or remote.
    """
    if revision is None:
        return _dataset_now(project, name)
    with tempfile.TemporaryDirectory(dir=project.local) as scratch, _files_at(project, name, revision) as files:
        copy = ProjectPaths(Path(scratch))

        def fetch(path: Path) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            files.get(f"/{copy.relative(path)}", str(path), recursive=True)

        for path in (copy.params, copy.root / "dvc.lock", copy.raw(f"{name}.dvc"), copy.ledger(name)):
            if files.exists(f"/{copy.relative(path)}"):
                fetch(path)
        entry = read_yaml(copy.params)["datasets"].get(name) if copy.params.is_file() else None
        if entry is None:
            raise ThreatscopeError(f"The project had no dataset {name} at {revision}. Give a later commit.")
        if _lock_is_current(copy, name, entry):
            fetch(copy.derived(name, "split"))
            return Dataset.load(copy.derived(name, "split"))
        logger.info(f"{name} had not been split again at {revision}, so its raw data is read.")
        fetch(copy.raw(name))
        return _read_afresh(copy, name, DatasetSettings.parse(entry, f"params.yaml at {revision}"))


def _dataset_now(project: ProjectPaths, name: str) -> Dataset:
    # `prepare` is left out: it is stale after any change to params.yaml.
    if not set(stale_stages(project, f"split@{name}")) - {"prepare"}:
        return Dataset.load(project.derived(name, "split"))
    logger.info(f"{name} has not been split since it changed, so its raw data is read.")
    return _read_afresh(project, name, load_params(project.params).dataset(name))


@contextmanager
def _files_at(project: ProjectPaths, name: str, revision: str) -> Iterator[Any]:
    """Open the project's files at a revision. A failure to read them in the block becomes a clear error."""
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException

    try:
        files = DVCFileSystem(str(project.root), rev=revision)
        files.ls("/")  # Raises for an unknown revision, which `exists` would not.
        yield files
    except (DvcException, OSError) as error:
        raise ThreatscopeError(
            f"{name} cannot be read at {revision} ({error}). Give a commit whose data is in DVC's cache or remote."
        ) from None


def _lock_is_current(project: ProjectPaths, name: str, entry: dict[str, Any]) -> bool:
    """Say whether dvc.lock shows that each stage up to `split` ran on the output before it, with `entry`'s values."""
    lock = project.root / "dvc.lock"
    dvc_file = project.raw(f"{name}.dvc")
    if not lock.is_file():
        return False
    stages = read_yaml(lock).get("stages", {})
    hashes = {}  # What each path held after the stages so far.
    if dvc_file.is_file():
        hashes[project.relative(project.raw(name))] = read_yaml(dvc_file)["outs"][0]["md5"]
    for stage in _STAGES:
        recorded = stages.get(f"{stage}@{name}")
        if recorded is None or recorded["params"]["params.yaml"][f"datasets.{name}.{stage}"] != entry.get(stage):
            return False
        for dependency in recorded["deps"]:
            if dependency["path"] in hashes and hashes[dependency["path"]] != dependency["md5"]:
                return False
        hashes |= {output["path"]: output["md5"] for output in recorded["outs"]}
    return True


def _read_afresh(project: ProjectPaths, name: str, settings: DatasetSettings) -> Dataset:
    """Return what `ingest`, `validate` and `split` would give, but go on past errors in the data."""
    raw = project.raw(name)
    dataset = ingest(raw, settings.ingest, project.relative(raw))
    dataset = validate_quickly(dataset, settings.validation)
    unreadable = dataset.images.filter(dataset.images["sha256"].is_null())["name"]
    dataset = dataset.with_set_aside(dict.fromkeys(unreadable, "corrupt-image"))
    return split(dataset, settings.split, read_ledger(project.ledger(name)))[0]
