"""Changes a lane's folder so that a kill, a power cut or a full disk at any moment leaves it with a working model.

Everything new is written under `.draft/` and flushed to the disk first. The rename of `lane.json` then makes the
change, and only after that is anything deleted.
"""

import getpass
import logging
import os
import platform
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from threatscope.core.errors import UsageError
from threatscope.core.files import write_json
from threatscope.runtime.lane.state import INSTALLS, STATE, Event, LaneState, is_lane

logger = logging.getLogger(__name__)

_LOCK = ".lock"
_DRAFT = ".draft"
# What a killed first install leaves, and what a new volume comes with.
_ALLOWED_IN_NEW_LANE = {_LOCK, _DRAFT, INSTALLS, STATE, "lost+found"}


def make_lane_folder(folder: Path) -> None:
    """Make `folder` if need be. Raises UsageError if it is no lane's and holds something else."""
    if is_lane(folder):
        return
    if folder.is_file() or (folder.is_dir() and {path.name for path in folder.iterdir()} - _ALLOWED_IN_NEW_LANE):
        raise UsageError(f"{folder} is neither empty nor a lane's folder. Give a new folder.")
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def locked_for_change(folder: Path) -> Iterator[Path]:
    """Wait until no other process is changing the lane, and yield an empty draft folder. Readers take no lock."""
    lock = FileLock(folder / _LOCK)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        logger.info(f"Another process is changing {folder}. Waiting for it.")
        held = lock.acquire()
    draft = folder / _DRAFT
    with held:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def next_event(history: Sequence[Event], **fields: Any) -> Event:
    """Return an event with these `fields` that follows `history`, made now by this user."""
    when = datetime.now(UTC).isoformat(timespec="seconds")
    return Event(number=len(history) + 1, when=when, who=_current_user(), **fields)


def commit(folder: Path, history: Sequence[Event], event: Event, unpacked: Path | None = None) -> None:
    """Add `event` to the lane's `history`, and so put it into effect. An install brings its `unpacked` shipment.

    The caller holds `locked_for_change`.
    """
    state = LaneState(history=[*history, event])
    new_state_file = folder / _DRAFT / STATE
    write_json(new_state_file, state.model_dump())
    _flush(*(folder / _DRAFT).rglob("*"))
    if unpacked:
        target = event.install_folder(folder)
        shutil.rmtree(target, ignore_errors=True)  # An install that was killed may have come this far.
        target.parent.mkdir(exist_ok=True)
        unpacked.rename(target)
        _flush(target.parent, folder)
    new_state_file.replace(folder / STATE)
    _flush(folder)
    delete_unused_installs(folder, state)


def delete_unused_installs(folder: Path, state: LaneState) -> None:
    """Delete the installs that the lane no longer keeps. A server that still uses one has its files in memory."""
    kept = {event.install_folder(folder) for event in state.installs if event}
    for path in sorted((folder / INSTALLS).glob("[0-9]" * 6)):
        if path not in kept:
            try:
                shutil.rmtree(path)
            except OSError as error:  # The change is in effect, so the command must not look as if it had failed.
                logger.warning(f"{path} is no longer needed, but could not be deleted: {error}")


def _flush(*paths: Path) -> None:
    """Wait until these files, and the names in these folders, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _current_user() -> str:
    """Return USER@HOST. Under sudo, the user is the one who called it. Nothing verifies either."""
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        user = f"uid {os.getuid()}"
    return f"{user}@{platform.node()}"
