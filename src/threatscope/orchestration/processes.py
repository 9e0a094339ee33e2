"""Runs child processes that never outlive their parent, even if the parent is killed."""

import logging
import re
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from threatscope.config.tracking import RETRIES_VARIABLE
from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.mlflow_retries import PATIENT_RETRIES
from threatscope.pipeline.dvc import stage_environment

logger = logging.getLogger(__name__)

# The guard is a shell that waits on a pipe from the parent. $0 is a process group, and $1 is the grace in seconds.
# A line on the pipe dismisses the guard. If the pipe closes without one, as it does when the parent is killed, the
# guard interrupts the group, terminates it after 3 seconds, and kills it when the grace is over.
_GUARD_SCRIPT = """
read -r _ && exit
kill -s INT -- "-$0"
for tenths in $(seq "${1}0"); do
  sleep 0.1
  kill -s 0 -- "-$0" || exit
  [ "$tenths" = 30 ] && kill -s TERM -- "-$0"
done
kill -s KILL -- "-$0"
"""
LINES_IN_ERROR = 12  # An error shows this many of the failed command's last lines.
# Blank lines, and DVC's advice to commit and push, which a flow does by itself. DVC's only switch for that advice is
# --quiet, which hides its errors too. Nothing is decided by this text: if DVC rewords it, the log gets longer.
_UNWANTED_LINE = re.compile(r"|(To track the changes|To enable auto staging|\t(git add|dvc config)|Use `dvc push`) ?.*")


class GuardedProcess:
    """A child process in a process group of its own, which ends when `end` is called or when this process dies.

    `options` go to `subprocess.Popen`. The group has `grace_seconds` to end by itself before it is killed.
    """

    def __init__(self, command: Sequence[object], grace_seconds: int = 5, **options: Any) -> None:
        self.process = subprocess.Popen(
            [str(word) for word in command], stdin=subprocess.DEVNULL, start_new_session=True, **options
        )
        self._guard = subprocess.Popen(
            ["sh", "-c", _GUARD_SCRIPT, str(self.process.pid), str(grace_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._end_lock = threading.Lock()

    def end(self) -> None:
        """End the whole group and wait for that, unless the process has succeeded. Any thread may call this."""
        with self._end_lock:
            if self._guard.returncode is not None:
                return
            # The process must be reaped meanwhile, or the guard would take its zombie for a live group.
            threading.Thread(target=self.process.wait, daemon=True).start()
            has_succeeded = self.process.poll() == 0
            self._guard.communicate(b"\n" if has_succeeded else b"")


class CommandRunner:
    """Runs commands in one folder, from any thread, and logs their output. `stop` ends them all.

    `environment` is added to the variables of this process.
    """

    def __init__(self, folder: Path, environment: Mapping[str, str] | None = None) -> None:
        self.folder = folder
        self.environment = stage_environment() | {RETRIES_VARIABLE: str(PATIENT_RETRIES)}
        self.environment.update(environment or {})
        self.stopped = threading.Event()
        self._running: set[GuardedProcess] = set()

    def run(self, title: str, command: Sequence[object]) -> None:
        """Run a command to its end. Unless it exits with 0, raise an error with `title` and its last lines."""
        child = GuardedProcess(
            command,
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._running.add(child)
        try:
            # This is checked after the child is listed, so that a `stop` at any moment reaches it.
            if self.stopped.is_set():
                raise ThreatscopeError(f"{title} was stopped.")
            last_lines = _log_output(child.process)
            if child.process.wait() != 0:
                raise ThreatscopeError("\n".join([f"{title} failed:", *last_lines]))
        finally:
            child.end()
            self._running.discard(child)

    def stop(self) -> None:
        """End the commands that are running, and refuse any further ones."""
        self.stopped.set()
        for child in list(self._running):
            child.end()


def _log_output(process: subprocess.Popen[Any]) -> list[str]:
    """Log each line as the process prints it, and return the last ones."""
    last_lines: deque[str] = deque(maxlen=LINES_IN_ERROR)
    for raw_line in process.stdout or ():
        line = raw_line.rstrip()
        if not _UNWANTED_LINE.fullmatch(line):
            logger.info(line)
            last_lines.append(line)
    return list(last_lines)
