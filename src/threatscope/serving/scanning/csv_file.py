"""Writes a scan's results as CSV. Each result is in the file before it is reported, so a kill loses none."""

import csv
import io
import logging
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from threatscope.core.errors import UsageError
from threatscope.core.results import Result
from threatscope.serving.scanning.file_locks import check_may_overwrite, is_stream, open_locked, open_replacement
from threatscope.serving.scanning.video_events import VideoResult

logger = logging.getLogger(__name__)

# The table of every version of threatscope starts with these columns, and is recognised by them.
FIRST_COLUMNS = ("source", "decision", "class", "score", "x1", "y1", "x2", "y2", "start", "end", "error")
COLUMNS = (*FIRST_COLUMNS, "reasons", "best_score", "opaque_boxes_xyxy", "model", "scanned_at")
BYTE_ORDER_MARK = "\ufeff".encode()  # It tells Excel that the text is UTF-8.
LONGEST_ROW_BYTES = 16 << 10  # Anything longer is not one row that was cut short, and so is never dropped.


class CsvTable:
    """A CSV file with a row for each detection, and one row for an image that has none.

    A video has the rows of each event's worst frame. `model` is the version to name in each row. With `resume`, rows
    are added to an earlier scan's; otherwise they replace them.
    """

    def __init__(self, path: Path, model: str, resume: bool = False) -> None:
        self.check(path)
        self._model = model
        self._file: BinaryIO
        if is_stream(path):
            self._file = path.open("wb")
        else:
            self._file = open_locked(path)
            if resume and self._resume(path):
                return
            self._file.seek(0)
            self._file.truncate()
        self._file.write(BYTE_ORDER_MARK + _encode_rows([COLUMNS]))
        self._file.flush()

    @staticmethod
    def check(path: Path) -> None:
        """Raise `UsageError` for a file that no scan wrote, or that another scan is writing."""
        check_may_overwrite(path, BYTE_ORDER_MARK + ",".join(FIRST_COLUMNS).encode())

    def add(self, result: Result) -> None:
        """Write the rows of one image or video."""
        events = result.events if isinstance(result, VideoResult) else []
        parts = [(event.summary, {"start": round(event.start, 3), "end": round(event.end, 3)}) for event in events]
        if result.error or not events:
            parts.append((result, {}))
        shared = {
            "source": _escape_formula(result.source),
            "model": _escape_formula(self._model),
            "scanned_at": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        rows = []
        for part, times in parts:
            for row in _detection_rows(part):
                cells = shared | times | row
                rows.append([cells.get(column) for column in COLUMNS])
        self._file.write(_encode_rows(rows))
        self._file.flush()

    def close(self) -> None:
        """Close and unlock the file."""
        self._file.close()

    def _resume(self, path: Path) -> bool:
        """Move to the end of an earlier scan's last whole row. Return False if not even its header is whole."""
        self._file.seek(len(BYTE_ORDER_MARK))
        first_line = self._file.readline()
        start = self._file.tell()
        if not first_line.endswith(b"\n") and _encode_rows([COLUMNS]).startswith(first_line):
            return False
        header = tuple(first_line.decode(errors="replace").rstrip("\r\n").split(","))
        if header not in (COLUMNS, FIRST_COLUMNS):
            raise UsageError(
                f"{path} has other columns or line ends than a scan writes, so no rows can be added. Give another name."
            )
        self._file.seek(start)
        self._repair_last_row(path, len(header))
        if header != COLUMNS:  # An earlier version's table gets the columns that it lacks.
            self._file.seek(start)
            with self._file, open_replacement(path) as widened:
                widened.write(BYTE_ORDER_MARK + _encode_rows([COLUMNS]))
                for row in csv.reader(self._text_lines()):
                    widened.write(_encode_rows([row + [""] * (len(COLUMNS) - len(row))]))
            self._file = widened
        self._file.seek(0, io.SEEK_END)
        return True

    def _repair_last_row(self, path: Path, columns: int) -> None:
        """Complete or drop a last row that a kill cut short. With a quote left open, it would swallow the new rows."""
        start = end = self._file.tell()
        row: list[str] = []
        try:
            for row in csv.reader(self._text_lines()):  # noqa: B007
                start = end
                end = self._file.tell()
        except csv.Error as error:
            raise UsageError(f"{path} is damaged ({error}), so no rows can be added. Give another name.") from None
        self._file.seek(start)
        last = self._file.read()
        quotes_are_closed = last.count(b'"') % 2 == 0
        if quotes_are_closed and (last.endswith(b"\n") or len(row) == columns):
            if not last.endswith(b"\n"):
                self._file.write(b"\n" if last.endswith(b"\r") else b"\r\n")
            return
        if len(last) > LONGEST_ROW_BYTES:
            raise UsageError(f"{path} has a quote that is never closed, so no rows can be added. Give another name.")
        logger.warning(f"{path}: its last row was cut short, and is dropped: {last.decode(errors='replace')!r}.")
        self._file.seek(start)
        self._file.truncate()

    def _text_lines(self) -> Iterator[str]:
        return (line.decode(errors="surrogateescape") for line in self._file)


def _detection_rows(result: Result) -> list[dict[str, Any]]:
    """Return the cells, by column, of each detection's row; or of the one row for an image without detections."""
    image = {
        "decision": result.decision,
        "error": _escape_formula(result.error or ""),
        "reasons": " ".join(result.reasons),
        "best_score": result.score,
        "opaque_boxes_xyxy": orjson.dumps(result.opaque_boxes_xyxy).decode() if result.opaque_boxes_xyxy else None,
    }
    rows = []
    for detection in result.detections:
        corners = dict(zip(("x1", "y1", "x2", "y2"), detection.box_xyxy, strict=True))
        rows.append(image | {"class": _escape_formula(detection.name), "score": detection.score} | corners)
    return rows or [image]


def _encode_rows(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")


def _escape_formula(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
