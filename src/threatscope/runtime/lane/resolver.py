"""Supplies `Detector.load` with what a lane's folder has in service, and follows its installs and rollbacks."""

from pathlib import Path

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.lane.state import STATE, LaneState, read_state_file
from threatscope.runtime.resolved_model import ResolvedModel


class LaneResolver:
    """The `ModelResolver` of a lane's folder. It only reads, and while nothing changes it reads only lane.json."""

    project: ProjectPaths | None = None

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._content = read_state_file(self._folder)
        self._state = LaneState.decode(self._content, self._folder)

    def resolve(self) -> ResolvedModel:
        """Return the bundle that is in service, checked against the hash that it was installed with."""
        self._read_state()
        while True:
            install = self._state.installs.current
            try:
                return ResolvedModel(install.load_bundle(self._folder), install.release.name)
            except (ThreatscopeError, OSError):
                if not self._read_state():  # Otherwise a later install may just have deleted those files.
                    raise

    def refresh(self, loaded: Bundle) -> ResolvedModel:
        """Read the lane's state again. If `loaded` is still in service, that same object comes back."""
        self._read_state()
        release = self._state.history[-1].release
        if release.bundle_sha256 == loaded.sha256:
            return ResolvedModel(loaded, release.name)
        return self.resolve()

    def _read_state(self) -> bool:
        """Read lane.json, and return whether it has changed. A running server never steps back in time."""
        content = read_state_file(self._folder)
        if content == self._content:
            return False
        state = LaneState.decode(content, self._folder)
        known = self._state.history
        if state.history[: len(known)] != known:
            raise ThreatscopeError(
                f"{self._folder / STATE} has lost events that this process has seen, as after a restored backup. "
                "Check `threatscope lane status`, and restart this process to follow the folder as it is."
            )
        self._state = state
        self._content = content
        return True
