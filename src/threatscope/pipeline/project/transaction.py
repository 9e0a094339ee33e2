"""Puts a delivery into a dataset so that all of the change happens, or none of it.

An undo record is written first. Then the folders are moved and DVC records them. Renaming the new params.yaml into
place is the commit. Until then the record describes how to go back, and the next command to open the project does so.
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

_UNDO_FILE = "journal.json"


class UndoRecord(Section):
    """All that is needed to undo an `add` that was killed."""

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
        self._undo_file = self.folder / _UNDO_FILE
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
        with exclusive_repository(project) as repo:
            write_atomically(self._new_params, new_params())
            tracked = dvc_file.read_text(encoding="utf-8") if dvc_file.is_file() else None
            undo_record = UndoRecord(dataset=dataset, batch=batch, sizes=_sizes(self.draft), dvc_file=tracked)
            write_json(self._undo_file, undo_record.model_dump())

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
        if self._undo_file.is_file() and self._new_params.is_file():
            undo_record = UndoRecord.parse(read_json(self._undo_file), self._undo_file)
            self._undo(undo_record)
            undone = undo_record.dataset
        self._undo_file.unlink(missing_ok=True)
        if self.folder.exists():
            shutil.rmtree(self.folder)
        return undone

    def _undo(self, undo_record: UndoRecord) -> None:
        """Put the dataset back as it was. Each step can be repeated, so this too may be killed at any moment."""
        project = self.project
        target = project.raw(undo_record.dataset) / undo_record.batch
        if not self.draft.exists():
            if target.exists():
                self._refuse_changed(target, undo_record)
                target.rename(self.draft)
            self.draft.mkdir(exist_ok=True)  # From here on, whatever is at `target` is not the delivery.
        if self._replaced.exists() and not target.exists():
            self._replaced.rename(target)
        if self._ledger.exists():
            self._ledger.replace(project.ledger(undo_record.dataset))
        dvc_file = project.raw(f"{undo_record.dataset}.dvc")
        if undo_record.dvc_file is None:
            dvc_file.unlink(missing_ok=True)
        else:
            staged = self.folder / dvc_file.name
            write_atomically(staged, undo_record.dvc_file.encode())
            staged.replace(dvc_file)

    def _refuse_changed(self, target: Path, undo_record: UndoRecord) -> None:
        """Raise if `target` has files that are neither the delivery's nor those it replaced: somebody's later work."""
        known = {*undo_record.sizes.items(), *_sizes(self._replaced).items()}
        changed = sorted(name for name, size in _sizes(target).items() if (name, size) not in known)
        if changed:
            raise ThreatscopeError(
                f"An `add` to {undo_record.dataset} was interrupted, and "
                f"{self.project.relative(target / changed[0])} has "
                f"changed since. To undo the `add`, move {self.project.relative(target)} out of the project. "
                f"To keep the project as it is, delete {self.project.relative(self.folder)}."
            )


@contextmanager
def transaction(project: ProjectPaths) -> Iterator[Transaction]:
    """Start an `add`, once any other has ended. Whatever the block does not commit is undone."""
    with _one_add_at_a_time(project):
        work = Transaction(project)
        _undo_earlier(work)
        work.folder.mkdir()
        try:
            yield work
        finally:
            work.close()


def undo_interrupted_add(project: ProjectPaths) -> None:
    """Undo an `add` that was killed. If an `add` is moving its data at this moment, wait for it to end."""
    if (_work_folder(project) / _UNDO_FILE).is_file():
        with _one_add_at_a_time(project):
            _undo_earlier(Transaction(project))


@contextmanager
def stage_running(project: ProjectPaths) -> Iterator[None]:
    """Keep `add` from changing the data and params.yaml during the block. Many stages may do so at once."""
    with _stage_lock(project) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        undo_interrupted_add(project)
        yield


@contextmanager
def exclusive_repository(project: ProjectPaths) -> Iterator[Any]:
    """Open DVC's repository, and keep stages and `dvc` commands from running during the block.

    DVC hashes a stage's inputs after the stage has run, so it would record new data as the source of an old result.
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
        logger.warning(f"An `add` to {dataset} was interrupted, and has been undone. The data is as it was before.")


def _work_folder(project: ProjectPaths) -> Path:
    return project.local / "adding"


def _sizes(folder: Path) -> dict[str, int]:
    """Return each file's size in bytes. Hidden files, which DVC and file managers leave behind, are left out."""
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
