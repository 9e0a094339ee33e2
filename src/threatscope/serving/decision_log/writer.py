"""Appends to the decision log.

An entry is handed to the operating system before its answer is given, so a kill loses none. Each file has one writer,
and is never opened again. So a line that a kill or a full disk cuts short is its file's last, and harms no other.
"""

import logging
import os
import secrets
import threading
from contextlib import suppress
from datetime import UTC, date, datetime
from io import FileIO
from pathlib import Path
from typing import Any, Self

import orjson

from threatscope.core.errors import ThreatscopeError
from threatscope.core.results import Result
from threatscope.serving.decision_log.files import new_file_name

logger = logging.getLogger(__name__)

FORMAT = 1
MOST_FILE_BYTES = 64 << 20
SYNC_SECONDS = 1.0  # A loss of power can cost the entries of this long.


class LogError(ThreatscopeError):
    """An entry could not be written, so its answer must not be given."""


class DecisionLog:
    """The log in one folder, as a context manager. Any thread may append to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.problem: str | None = None  # Why the last write failed, until one works again.
        self._file: FileIO | None = None
        self._day: date | None = None
        self._size = 0
        self._has_entry = False
        self._unsynced: list[FileIO] = []  # The files that have been written to, of which all but `_file` are done.
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._syncer = threading.Thread(target=self._keep_syncing, daemon=True)
        self._run = secrets.token_hex(6)
        self._count = 0
        self._failed_at = ""
        self._withheld = 0  # The answers that could not be logged since then.

    def __enter__(self) -> Self:
        try:
            self._write(b"\n", datetime.now(UTC))
        except OSError as error:
            raise ThreatscopeError(
                f"The decision log cannot be written in {self.folder} ({error.strerror}). "
                "Give another folder with --log, or turn the log off with --no-log."
            ) from None
        logger.info(f"Decisions are logged in {self.folder}.")
        self._syncer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._syncer.join()
        with self._lock:
            self._leave_file()
        self._sync()

    def append(self, answer: dict[str, Any]) -> str:
        """Write an entry, which is `answer` with the time and an id, and return that id. Raises `LogError`."""
        with self._lock:
            try:
                self._end_gap()
                return self._write_entry(answer)
            except OSError as error:
                self._withheld += 1
                raise LogError(self._fail(error)) from None

    def is_writable(self) -> bool:
        """Return whether the last write worked. If it did not, try again."""
        with self._lock:
            try:
                self._end_gap()
            except OSError as error:
                self._fail(error)
            return self.problem is None

    def _write_entry(self, answer: dict[str, Any]) -> str:
        now = datetime.now(UTC)
        self._count += 1
        entry_id = f"{self._run}-{self._count}"
        entry = {"format": FORMAT, "time": now.isoformat(timespec="microseconds"), "id": entry_id, **answer}
        self._write(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE), now)
        self._has_entry = True
        return entry_id

    def _end_gap(self) -> None:
        """If the log has failed, write an entry that says how many answers it lacks."""
        if self.problem:
            message = f"{self._withheld:,} answers were `error` from {self._failed_at}, because {self.problem}"
            gap = Result("", "error", [], message).as_json()
            self._write_entry(gap | {"model": "", "withheld": self._withheld})
            logger.warning(f"The decision log in {self.folder} is being written again. {message}.")
            self.problem = None
            self._withheld = 0

    def _fail(self, error: OSError) -> str:
        """Note that the log has failed, and return the problem. The next write goes to a new file."""
        if not self.problem:
            self._failed_at = datetime.now(UTC).isoformat(timespec="seconds")
            logger.error(f"The decision log in {self.folder} cannot be written ({error.strerror}). All is `error`.")
        self.problem = f"the decision log cannot be written ({error.strerror})"
        self._leave_file()
        return self.problem

    def _write(self, line: bytes, now: datetime) -> None:
        file = self._file
        # A file that someone has deleted would take entries for ever, and nobody could read them.
        if not file or now.date() != self._day or self._size >= MOST_FILE_BYTES or not os.fstat(file.fileno()).st_nlink:
            file = self._start_file(now)
        while line:  # A disk that fills up takes a part, and refuses the rest.
            written = file.write(line)
            self._size += written
            line = line[written:]
        if file not in self._unsynced:
            self._unsynced.append(file)

    def _start_file(self, now: datetime) -> FileIO:
        self._leave_file()
        self.folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        self._file = FileIO(self.folder / new_file_name(now), "x")
        self._day = now.date()
        self._has_entry = False
        self._size = 0
        return self._file

    def _leave_file(self) -> None:
        """Stop writing to the current file. One that has no entry is deleted, or a full disk would collect them."""
        file = self._file
        self._file = None
        if file is None:
            return
        if not self._has_entry:
            with suppress(OSError):
                Path(str(file.name)).unlink()
        if file not in self._unsynced:
            self._unsynced.append(file)

    def _keep_syncing(self) -> None:
        while not self._closing.wait(SYNC_SECONDS):
            self._sync()

    def _sync(self) -> None:
        """Have the disk take what was written, and close the files that are done. No answer waits for this."""
        with self._lock:
            files = self._unsynced
            self._unsynced = []
            done = [file for file in files if file is not self._file]
        for file in files:
            try:
                os.fsync(file.fileno())
            except OSError as error:  # A network share reports a full disk only now.
                with self._lock:
                    self._fail(error)
        for file in done:
            with suppress(OSError):
                file.close()
