"""What a lane's folder holds: `lane.json`, and each shipment that is still needed, unpacked under `installs/`.

`lane.json` is the lane's history, and what is in service follows from that alone. So one rename of that file both
makes a change and records it, and the two can never disagree.
"""

from pathlib import Path
from typing import Literal, NamedTuple, Self

import orjson
from pydantic import model_validator

from threatscope.core.errors import ThreatscopeError, UsageError, refuse_newer
from threatscope.core.settings import Section
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.lane.release import Release

FORMAT = 1
STATE = "lane.json"
INSTALLS = "installs"
BUNDLE = "bundle"  # The subfolder of a shipment.


class Event(Section):
    """An install or a rollback at a lane. The fields are a stored format."""

    number: int  # The place in the lane's history, from 1.
    action: Literal["install", "rollback"]
    when: str  # ISO 8601, in UTC.
    who: str
    release: Release  # What is in service after this event.
    reason: str | None = None
    # These three are of an install: the shipment's hash, and the length and the last entry of the record in it.
    file_sha256: str | None = None
    record_entries: int = 0
    record_sha256: str = ""

    def install_folder(self, lane_folder: Path) -> Path:
        """Return where this install's shipment is unpacked. Nothing in that folder ever changes."""
        return lane_folder / INSTALLS / f"{self.number:06}"

    def load_bundle(self, lane_folder: Path) -> Bundle:
        """Return this install's bundle. Raises ThreatscopeError if it is not the one that was installed."""
        bundle = Bundle.load(self.install_folder(lane_folder) / BUNDLE)
        if bundle.sha256 != self.release.bundle_sha256:
            raise ThreatscopeError(f"{bundle.folder} is not the bundle that was installed as {self.release.name}.")
        return bundle


class KeptInstalls(NamedTuple):
    """The installs whose files a lane keeps."""

    current: Event  # The one in service.
    previous: Event | None  # The one that a rollback returns to. A rollback uses it up.
    last: Event  # The one with the newest record that the lane has seen. After a rollback, it is not `current`.


class LaneState(Section):
    """The content of lane.json."""

    format: int = FORMAT
    history: list[Event]  # Oldest first. It only ever grows.

    @model_validator(mode="after")
    def _check_history(self) -> Self:
        """Refuse a history that no series of installs and rollbacks leaves."""
        if [event.number for event in self.history] != list(range(1, len(self.history) + 1)):
            raise ValueError("the events of the history are not numbered from 1 without a gap.")
        if self.installs.current.release != self.history[-1].release:
            raise ValueError("the last event names another release than the history leads to.")
        return self

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the state of the lane in `folder`."""
        return cls.decode(read_state_file(folder), folder)

    @classmethod
    def decode(cls, content: bytes, folder: Path) -> Self:
        """Parse the content of the lane.json in `folder`. A newer format is refused."""
        path = folder / STATE
        remedy = "Restore it, or install into a new folder."
        try:
            fields = orjson.loads(content)
        except orjson.JSONDecodeError:
            raise ThreatscopeError(f"{path} is damaged. {remedy}") from None
        refuse_newer(path, isinstance(fields, dict) and fields.get("format"), FORMAT)
        try:
            return cls.parse(fields, path)
        except ThreatscopeError as error:
            raise ThreatscopeError(f"{error}\nThe file is damaged. {remedy}") from None

    @property
    def installs(self) -> KeptInstalls:
        """The installs that matter after the whole history."""
        current = previous = last = None
        for event in self.history:
            if event.action == "rollback":
                current, previous = previous, None
                continue
            if current and current.release.bundle_sha256 != event.release.bundle_sha256:
                previous = current
            current = last = event
        if current is None or last is None:
            raise ValueError("the history leaves nothing in service.")
        return KeptInstalls(current, previous, last)

    @property
    def standing_rollback(self) -> Event | None:
        """The rollback by which the lane serves another release than the last that it installed, if there is one."""
        return self.history[-1] if self.history[-1].action == "rollback" else None


def is_lane(folder: Path) -> bool:
    """Return whether a shipment has been installed in `folder`."""
    return (folder / STATE).exists()


def read_state_file(folder: Path) -> bytes:
    """Return the content of a lane's lane.json. Raises UsageError if `folder` is no lane's."""
    try:
        return (folder / STATE).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(
            f"{folder} has no {STATE}, so it is no lane's folder. Make one with `threatscope lane install`."
        ) from None
