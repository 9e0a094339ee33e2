"""Makes a new folder appear whole, or not at all."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import require_empty_folder

logger = logging.getLogger(__name__)


@contextmanager
def scratch_beside(folder: Path) -> Iterator[Path]:
    """Yield an empty work folder on the file system of `folder`, under a lock, and delete it afterwards.

    Whatever a killed run left in the work folder is deleted first.
    """
    draft_area = folder.with_name(f".{folder.name}.draft")
    draft_area.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(draft_area / "lock").acquire(blocking=False)
    except Timeout:
        raise ThreatscopeError(f"Another process is writing {folder}. Wait for it, or give another folder.") from None
    with lock:
        try:
            # The folder may lie inside a repository, and hold scans. DVC would apply `*` to the files around it too.
            (draft_area / ".gitignore").write_text("/.gitignore\n/lock\n/work/\n")
            shutil.rmtree(draft_area / "work", ignore_errors=True)
            (draft_area / "work").mkdir()
            yield draft_area / "work"
        finally:
            shutil.rmtree(draft_area / "work", ignore_errors=True)
            shutil.rmtree(draft_area, ignore_errors=True)


def move_into_place(draft: Path, folder: Path) -> None:
    """Rename `draft` to `folder` in one step. An empty `folder` is replaced, and its permissions are kept."""
    require_empty_folder(folder)
    is_current = folder == Path.cwd()
    if folder.exists():
        shutil.copymode(folder, draft)
    draft.rename(folder)
    if is_current:
        logger.info("The current folder was replaced. Run `cd .` to see its files.")
