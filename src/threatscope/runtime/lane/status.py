"""What a lane has in service, whether its files are whole, and where a rollback would take it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from threatscope.core.errors import ThreatscopeError
from threatscope.runtime.lane.release import Release
from threatscope.runtime.lane.shipment import read_record
from threatscope.runtime.lane.state import Event, LaneState
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry

_SHIP_ANOTHER = "To serve another version, roll back or promote in the project, and ship that."


@dataclass(frozen=True)
class LaneStatus:
    """A lane's state, with what its files say of it."""

    state: LaneState
    damage: str | None  # What is wrong with the files of the release in service, if anything is.
    rollback_to: Release | None  # Where a rollback would go.
    no_rollback: str | None  # Otherwise, why there can be none.

    @property
    def in_service(self) -> Release:
        """The release that the lane's folder stands for."""
        return self.state.installs.current.release

    @property
    def notices(self) -> list[str]:
        """Sentences on what someone should know or act on."""
        sentences = self.in_service.caveats
        if self.state.standing_rollback:
            champion = self.state.installs.last.release
            sentences.append(
                f"This lane was rolled back, but its copy of the record has {champion.name} as the champion. "
                "The project does not know of that: roll back there too, and ship again."
            )
        if self.damage:
            sentences.append(f"The files of {self.in_service.name} are damaged. Install them again. {self.damage}")
        return sentences

    def as_json(self) -> dict[str, Any]:
        """Return what `lane status --json` prints."""
        return {
            **self.in_service.model_dump(),
            "rolled_back": self.state.standing_rollback is not None,
            "damaged": self.damage is not None,
            "rollback_to": self.rollback_to.version if self.rollback_to else None,
            "notices": self.notices,
            "history": [event.model_dump() for event in self.state.history],
        }

    def describe(self) -> list[str]:
        """Return the lines that tell a reader all but the history."""
        rollback = f"A rollback would return to {self.rollback_to.name}." if self.rollback_to else self.no_rollback
        in_service = f"In service: {self.in_service.name}, with the bundle {self.in_service.bundle_sha256}."
        return [in_service, *self.notices, str(rollback)]


def read_status(folder: Path) -> LaneStatus:
    """Read the lane in `folder`, and check the hashes of its files. This writes nothing, and waits for no install."""
    while True:
        state = LaneState.read(folder)
        damage = find_damage(folder, state.installs.current)
        try:
            status = LaneStatus(state, damage, rollback_target(folder, state).release, None)
        except ThreatscopeError as error:
            status = LaneStatus(state, damage, None, str(error))
        if LaneState.read(folder) == state:  # Otherwise an install may have deleted the files that were checked.
            return status


def find_damage(folder: Path, install: Event) -> str | None:
    """Return what is wrong with an install's bundle or record in the lane's `folder`, or None if both are whole."""
    try:
        install.load_bundle(folder)
        _installed_record(folder, install)
    except (ThreatscopeError, OSError) as error:
        return str(error)
    return None


def rollback_target(folder: Path, state: LaneState) -> Event:
    """Return the install that a rollback returns to. Raises ThreatscopeError, with the reason, if there is none.

    As in a project, a rollback goes only to a former champion that met the gate and has not been withdrawn.
    """
    previous = state.installs.previous
    if previous is None:
        raise ThreatscopeError(f"This lane has no previous release to return to. {_SHIP_ANOTHER}")
    release = previous.release
    entries = _installed_record(folder, state.installs.last)
    if withdrawal := history.current_withdrawal(entries, release.bundle_sha256):
        withdrawn = history.describe_withdrawal(release.name, withdrawal)
        raise ThreatscopeError(f"{withdrawn} So this lane cannot return to it. {_SHIP_ANOTHER}")
    gated = {entry.bundle_sha256 for entry in history.succession(entries) if entry.action in history.GATED}
    if release.bundle_sha256 not in gated:
        raise ThreatscopeError(
            f"This lane cannot return to {release.name}, which the record does not have as a former champion that "
            f"met the gate. {_SHIP_ANOTHER}"
        )
    if damage := find_damage(folder, previous):
        raise ThreatscopeError(f"This lane cannot return to {release.name}, whose files are damaged. {damage}")
    return previous


def _installed_record(folder: Path, install: Event) -> list[Entry]:
    """Return the record that came with an install. Raises ThreatscopeError if it has changed since."""
    try:
        entries = read_record(install.install_folder(folder))
    except OSError as error:
        raise ThreatscopeError(f"{error.filename}: {error.strerror}.") from None
    if entries[-1].sha256 != install.record_sha256:
        raise ThreatscopeError(f"{install.install_folder(folder)} does not hold the record that was installed.")
    return entries
