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
    """An empty work folder on the file system of `folder`, under a lock. What a killed run left in it is deleted."""
    holder = folder.with_name(f".{folder.name}.draft")
    holder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(holder / "lock").acquire(blocking=False)
    except Timeout:
        raise ThreatscopeError(f"Another process is writing {folder}. Wait for it, or give another folder.") from None
    with held:
        try:
            # It may lie inside a repository, and hold scans. Not `*`: DVC would apply that to the files around it.
            (holder / ".gitignore").write_text("/.gitignore\n/lock\n/work/\n")
            shutil.rmtree(holder / "work", ignore_errors=True)
            (holder / "work").mkdir()
            yield holder / "work"
        finally:
            shutil.rmtree(holder / "work", ignore_errors=True)
            shutil.rmtree(holder, ignore_errors=True)


def move_into_place(draft: Path, folder: Path) -> None:
    """One rename. An empty `folder` is replaced, and its permissions are kept."""
    require_empty_folder(folder)
    is_current = folder == Path.cwd()
    if folder.exists():
        shutil.copymode(folder, draft)
    draft.rename(folder)
    if is_current:
        logger.info("The current folder was replaced. Run `cd .` to see its files.")
