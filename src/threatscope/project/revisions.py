"""A dataset as it was at a git revision."""

import tempfile
from pathlib import Path

from threatscope.data.dataset import Dataset
from threatscope.errors import ThreatscopeError
from threatscope.project.layout import Project


def dataset_at(project: Project, name: str, revision: str | None) -> Dataset:
    """Its split tables, from DVC's cache or remote. Without a revision, those in the working folder."""
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException

    folder = project.derived(name, "split")
    if revision is None:
        return Dataset.load(folder)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            DVCFileSystem(str(project.root), rev=revision).get(
                f"/{project.show(folder)}", f"{scratch}/split", recursive=True
            )
        except (DvcException, OSError) as error:
            raise ThreatscopeError(
                f"{name} cannot be read at {revision} ({error}). That commit needs a dvc.lock with {name} in it."
            ) from None
        return Dataset.load(Path(scratch) / "split")
