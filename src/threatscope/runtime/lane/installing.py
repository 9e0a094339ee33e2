"""Checks a shipment against itself, against the lane and against this machine, and only then puts it into service."""

import hashlib
import re
from pathlib import Path

from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.runtime.lane.shipment import COPY_AGAIN, Contents, refuse_oversized, unpack
from threatscope.runtime.lane.state import LaneState, is_lane
from threatscope.runtime.lane.status import find_damage
from threatscope.runtime.lane.writing import (
    commit,
    delete_unused_installs,
    locked_for_change,
    make_lane_folder,
    next_event,
)
from threatscope.runtime.record.entries import has_entry
from threatscope.runtime.smoke_test import DoesNotRun, smoke_test


def install_shipment(path: Path, folder: Path, expected_sha256: str | None = None, again: bool = False) -> bool:
    """Install the shipment at `path` in the lane's `folder`. Return False if the lane has it in service already.

    `expected_sha256` is the file's hash as `ship` printed it. A release that this lane has rolled back needs `again`.
    If anything is refused, the lane stays as it was.
    """
    if expected_sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", expected_sha256):
        raise UsageError(f"--sha256 takes the 64 hex digits that `threatscope ship` printed, not {expected_sha256!r}.")
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Give one that `threatscope ship` wrote.")
    refuse_oversized(path.stat().st_size, path)

    with path.open("rb") as file:
        file_sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if expected_sha256 is not None and file_sha256 != expected_sha256.lower():
            raise ThreatscopeError(f"{path} has the SHA-256 {file_sha256}, and not the one given. {COPY_AGAIN}")
        make_lane_folder(folder)
        with locked_for_change(folder) as draft:
            unpacked = draft / "shipment"
            contents = unpack(file, path, unpacked)
            state = LaneState.read(folder) if is_lane(folder) else None
            if state:
                _check_that_it_may_follow(state, contents, path, again)
                if _is_in_service(folder, state, contents):
                    delete_unused_installs(folder, state)
                    return False
            try:
                smoke_test(contents.bundle, contents.release.name, every_shape=True)
            except DoesNotRun as error:
                raise ThreatscopeError(f"{path} cannot be installed on this machine. {error}") from None

            history = state.history if state else []
            event = next_event(
                history,
                action="install",
                release=contents.release,
                file_sha256=file_sha256,
                record_entries=len(contents.entries),
                record_sha256=contents.entries[-1].sha256,
            )
            commit(folder, history, event, unpacked)
    return True


def _check_that_it_may_follow(state: LaneState, contents: Contents, path: Path, again: bool) -> None:
    """Raise ThreatscopeError if the shipment is of another model, or would undo what the record or the lane decided."""
    release = contents.release
    last = state.installs.last
    if release.model != last.release.model:
        raise ThreatscopeError(
            f"{path} holds {release.name}, but this lane runs {last.release.model}. Give each model its own folder."
        )
    if not has_entry(contents.entries, last.record_sha256):
        problem = (
            "is older than, or has forked from," if len(contents.entries) < last.record_entries else "has forked from"
        )
        raise ThreatscopeError(
            f"The record in {path}, which ends at entry {len(contents.entries)} with {release.name} in service, "
            f"{problem} the one that this lane has seen, which ends at entry {last.record_entries}.\n"
            "Ship again from a project that has the lane's entries. `threatscope sync` joins copies that have forked."
        )
    rollback = state.standing_rollback
    if rollback and release.entry_sha256 == last.release.entry_sha256 and not again:
        raise ThreatscopeError(
            f"{path} holds {release.name}, which {rollback.who} rolled back at this lane at {rollback.when}. "
            "To put it back into service all the same, add --again."
        )


def _is_in_service(folder: Path, state: LaneState, contents: Contents) -> bool:
    """Return whether the lane serves this very shipment, from files that are whole."""
    current = state.installs.current
    return current.record_sha256 == contents.entries[-1].sha256 and find_damage(folder, current) is None
