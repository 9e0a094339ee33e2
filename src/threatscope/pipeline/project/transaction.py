"""Puts a delivery into a dataset so that all of the change happens, or none of it.

A journal is written first. Then the folders are moved and DVC records them. Renaming the new params.yaml into place
is the commit. Until then the journal describes how to go back, and the next command that opens the project does so.
"""

import fcntl
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, write_atomically, write_json
from threatscope.core.settings import Section
from threatscope.pipeline.dvc import ignore_in_git, locked_repository, track

logger = logging.getLogger(__name__)


class Journal(Section):
    dataset: str
    batch: str  # The delivery's folder inside the dataset. It is empty for the first delivery.
    sizes: dict[str, int]  # The delivery's files, in bytes.
    dvc_file: str | None  # What NAME.dvc held before, if it existed.


class Transaction:
    """The work folder of one `add`. Get it from `transaction`, which holds the lock."""

    def __init__(self, project: ProjectPaths) -> None:
        self.project = project
        self.folder = _work_folder(project)
        self.draft = self.folder / "draft"
        self._journal = self.folder / "journal.json"
        self._new_params = self.folder / "params.yaml"
        self._replaced = self.folder / "replaced"
        self._ledger = self.folder / "ledger"

    def commit(self, dataset: str, batch: str, new_params: Callable[[], bytes], drop_ledger: bool) -> None:
        """Move `draft` to the dataset's `batch`, in place of what is there, and write params.yaml.

        `new_params` is called at the last moment too, so that an edit made while DVC works is kept.
        """
        project = self.project
        target = project.raw(dataset) / batch
        dvc_file = project.raw(f"{dataset}.dvc")
        with changing(project) as repo:
            write_atomically(self._new_params, new_params())
            tracked = dvc_file.read_text(encoding="utf-8") if dvc_file.is_file() else None
            journal = Journal(dataset=dataset, batch=batch, sizes=_sizes(self.draft), dvc_file=tracked)
            write_json(self._journal, journal.model_dump())

            target.parent.mkdir(parents=True, exist_ok=True)
            ignore_in_git(repo, project.raw(dataset))  # Before the scans are where git can see them.
            if drop_ledger and project.ledger(dataset).exists():
                project.ledger(dataset).rename(self._ledger)
            if target.exists():
                target.rename(self._replaced)
            self.draft.rename(target)
            track(repo, project.raw(dataset))

            write_atomically(self._new_params, new_params())
            self._new_params.replace(project.params)

    def close(self) -> str | None:
        """Undo what was not committed, and delete the work folder. Returns the dataset's name if it was put back."""
        undone = None
        if self._journal.is_file() and self._new_params.is_file():
            journal = Journal.parse(read_json(self._journal), self._journal)
            self._undo(journal)
            undone = journal.dataset
        self._journal.unlink(missing_ok=True)
        if self.folder.exists():
            shutil.rmtree(self.folder)
        return undone

    def _undo(self, journal: Journal) -> None:
        """Each step can be repeated, so this too may be killed at any moment."""
        project = self.project
        target = project.raw(journal.dataset) / journal.batch
        if not self.draft.exists():
            if target.exists():
                self._refuse_changed(target, journal)
                target.rename(self.draft)
            self.draft.mkdir(exist_ok=True)  # From here on, whatever is at `target` is not the delivery.
        if self._replaced.exists() and not target.exists():
            self._replaced.rename(target)
        if self._ledger.exists():
            self._ledger.replace(project.ledger(journal.dataset))
        dvc_file = project.raw(f"{journal.dataset}.dvc")
        if journal.dvc_file is None:
            dvc_file.unlink(missing_ok=True)
        else:
            write_atomically(staged := self.folder / dvc_file.name, journal.dvc_file.encode())
            staged.replace(dvc_file)

    def _refuse_changed(self, target: Path, journal: Journal) -> None:
        """Files that are neither the delivery's nor those that it replaced are somebody's later work."""
        known = {*journal.sizes.items(), *_sizes(self._replaced).items()}
        if changed := sorted(name for name, size in _sizes(target).items() if (name, size) not in known):
            raise ThreatscopeError(
                f"An `add` to {journal.dataset} was interrupted, and {self.project.relative(target / changed[0])} has "
                f"changed since. To undo the `add`, move {self.project.relative(target)} out of the project. "
                f"To keep the project as it is, delete {self.project.relative(self.folder)}."
            )


@contextmanager
def transaction(project: ProjectPaths) -> Iterator[Transaction]:
    """Waits for any other `add`. Whatever the block does not commit is undone."""
    with _one_add_at_a_time(project):
        work = Transaction(project)
        _undo_earlier(work)
        work.folder.mkdir()
        try:
            yield work
        finally:
            work.close()


def undo_interrupted_add(project: ProjectPaths) -> None:
    """Afterwards the project is not half-added. If an `add` is moving its data now, this waits for it to end."""
    if (_work_folder(project) / "journal.json").is_file():
        with _one_add_at_a_time(project):
            _undo_earlier(Transaction(project))


@contextmanager
def stage_running(project: ProjectPaths) -> Iterator[None]:
    """Keeps `add` from changing the data and params.yaml during the block. Many stages may hold it at once."""
    with _stage_lock(project) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        undo_interrupted_add(project)
        yield


@contextmanager
def changing(project: ProjectPaths) -> Iterator[Any]:
    """DVC's repository, while no stage and no `dvc` command runs.

    DVC hashes a stage's inputs after it has run, so it would record new data as the source of an old result.
    """
    with _stage_lock(project) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ThreatscopeError(
                "A stage of the pipeline is running, so nothing was added. Run `add` again when it has ended."
            ) from None
        with locked_repository(project) as repo:
            yield repo


def _stage_lock(project: ProjectPaths) -> TextIO:
    project.local.mkdir(parents=True, exist_ok=True)
    return (project.local / "stages.lock").open("a")


@contextmanager
def _one_add_at_a_time(project: ProjectPaths) -> Iterator[None]:
    project.local.mkdir(parents=True, exist_ok=True)
    lock = FileLock(project.local / "add.lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        logger.info("Waiting for another `threatscope add` in this project.")
        held = lock.acquire()
    with held:
        yield


def _undo_earlier(work: Transaction) -> None:
    if dataset := work.close():
        logger.info(f"An `add` to {dataset} was interrupted, and has been undone. The data is as it was before.")


def _work_folder(project: ProjectPaths) -> Path:
    return project.local / "adding"


def _sizes(folder: Path) -> dict[str, int]:
    """Without hidden files, which DVC and file managers leave behind."""
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
