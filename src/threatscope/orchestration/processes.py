"""Child processes that never outlive their parent, however it ends."""

import re
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.dvc import stage_environment

# It waits on a pipe. The kernel closes that when the parent dies, even by SIGKILL, and then the group is ended.
_GUARD = """
read -r _ && exit
kill -s INT -- "-$0"
for tenths in $(seq "${1}0"); do
  sleep 0.1
  kill -s 0 -- "-$0" || exit
  [ "$tenths" = 30 ] && kill -s TERM -- "-$0"
done
kill -s KILL -- "-$0"
"""
LAST_LINES = 12
# Blank lines, and DVC's advice to do what a flow does by itself.
_NOISE = re.compile(r"|(To track the changes|To enable auto staging|\t(git add|dvc config)|Use `dvc push`) ?.*")


class Guarded:
    """A process in a group of its own. `end` interrupts the whole group, and kills what is left after `grace`."""

    def __init__(self, command: Sequence[object], grace_seconds: int = 5, **options: Any) -> None:
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, start_new_session=True, **options
        )
        self._guard = subprocess.Popen(
            ["sh", "-c", _GUARD, str(self.process.pid), str(grace_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._ending = threading.Lock()

    def end(self) -> None:
        with self._ending:
            if self._guard.returncode is None:
                # The process is reaped meanwhile: the guard would take its zombie for a live group.
                threading.Thread(target=self.process.wait, daemon=True).start()
                self._guard.communicate(b"\n" if self.process.poll() == 0 else b"")


class Commands:
    """Runs commands in a project from any thread, with their output in a log."""

    def __init__(self, folder: Path, environment: Mapping[str, str] | None = None) -> None:
        self.folder = folder
        # MLflow's client then outlasts an outage of about four minutes.
        self.environment = stage_environment() | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "7", **(environment or {})}
        self.stopped = threading.Event()
        self._running: set[Guarded] = set()

    def run(self, doing: str, command: Sequence[object], log: Callable[[str], None], fine: Sequence[int] = (0,)) -> str:
        """Returns its last lines, or raises with them."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        child, last = Guarded(command, 5, cwd=self.folder, env=self.environment, **options), deque[str]([], LAST_LINES)
        self._running.add(child)
        try:
            if self.stopped.is_set():
                raise ThreatscopeError(f"{doing} was stopped.")
            for line in filterfalse(_NOISE.fullmatch, map(str.rstrip, child.process.stdout or ())):
                log(line)
                last.append(line)
            if child.process.wait() not in fine:
                raise ThreatscopeError("\n".join([f"{doing} failed:", *last]))
        finally:
            child.end()
            self._running.discard(child)
        return "\n".join(last)

    def stop(self) -> None:
        self.stopped.set()
        for child in list(self._running):
            child.end()
