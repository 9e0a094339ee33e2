"""Takes a lane back to its previous release, without the project."""

from pathlib import Path

from threatscope.core.errors import ThreatscopeError
from threatscope.runtime.lane.state import LaneState
from threatscope.runtime.lane.status import rollback_target
from threatscope.runtime.lane.writing import commit, locked_for_change, next_event
from threatscope.runtime.record.reasons import reason_for_the_record
from threatscope.runtime.smoke_test import smoke_test


def roll_back(folder: Path, reason: str | None = None) -> None:
    """Put the previous release of the lane in `folder` back into service, if the record allows that and it runs."""
    reason = reason_for_the_record(reason)
    seen = LaneState.read(folder)
    with locked_for_change(folder):
        state = LaneState.read(folder)
        if state != seen:
            raise ThreatscopeError(f"{folder} has changed meanwhile. Nothing was done; run the command again.")
        try:
            target = rollback_target(folder, state)
            smoke_test(target.load_bundle(folder), target.release.name, every_shape=True)
        except ThreatscopeError as error:
            raise ThreatscopeError(f"Nothing was rolled back. {error}") from None
        event = next_event(state.history, action="rollback", release=target.release, reason=reason)
        commit(folder, state.history, event)
