"""Results as CSV and as COCO. Both are written as they come."""

import csv
import shutil
import tempfile
from pathlib import Path
from typing import Any

import orjson

from threatscope.core.results import Result
from threatscope.errors import UsageError
from threatscope.scanning.events import VideoResult

COLUMNS = ("source", "decision", "class", "score", "x1", "y1", "x2", "y2", "start", "end", "error")


class CsvTable:
    """A row for each detection, and one for an image with none. A video's are those of each event's worst frame."""

    def __init__(self, path: Path) -> None:
        _make_way(path, ",".join(COLUMNS).encode("utf-8-sig"))
        self._file = path.open("w", encoding="utf-8-sig", newline="")  # The mark tells Excel that it is UTF-8.
        self._writer = csv.DictWriter(self._file, COLUMNS)
        self._writer.writeheader()

    def add(self, result: Result) -> None:
        events = result.events if isinstance(result, VideoResult) else []
        parts = [(own.worst, {"start": round(own.start, 3), "end": round(own.end, 3)}) for own in events]
        for part, times in parts + [(result, {})] * (not events or bool(result.error)):
            shared = {"source": _text(result.source), "decision": part.decision, "error": _text(part.error or "")}
            rows: list[dict[str, Any]] = [
                {"class": _text(one.name), "score": one.score, **dict(zip(COLUMNS[4:8], one.box_xyxy, strict=True))}
                for one in part.detections
            ]
            self._writer.writerows(shared | times | row for row in rows or [{}])
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _make_way(path: Path, beginning: bytes) -> None:
    """An earlier scan's file is replaced. Any other may be somebody's labels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(beginning)) not in (beginning, b""):
                raise UsageError(f"{path} exists, and no scan wrote it. Give another name.")


def _text(cell: str) -> str:
    """A spreadsheet would run these as formulas."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


class CocoFile:
    """An image that could not be read is left out: listed with no annotation, it would pass for clean."""

    def __init__(self, path: Path, classes: list[str], description: str, scores: bool = True) -> None:
        _make_way(path, b'{"info":{"description":"Model-labelled')
        self._classes, self._scores = classes, scores
        self._file, self._annotations = path.open("wb"), tempfile.TemporaryFile()  # noqa: SIM115
        self._images = self._boxes = 0
        categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
        self._file.write(orjson.dumps({"info": {"description": description}, "categories": categories})[:-1])
        self._file.write(b',\n"images":[')

    def add(self, result: Result) -> None:
        if result.error:
            return
        self._images += 1
        width, height = result.size_wh
        image = {"id": self._images, "file_name": result.source, "width": width, "height": height}
        self._file.write(b",\n" * (self._images > 1) + orjson.dumps(image))
        for one in result.detections:
            self._boxes += 1
            x1, y1, x2, y2 = one.box_xyxy
            annotation = {
                "id": self._boxes,
                "image_id": self._images,
                "category_id": self._classes.index(one.name) + 1,
                "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
                "area": round((x2 - x1) * (y2 - y1), 2),
                "iscrowd": 0,
                "segmentation": [part for part in one.polygons or [] if len(part) >= 6],
            } | ({"score": one.score, "file_name": result.source} if self._scores else {})
            self._annotations.write(b",\n" * (self._boxes > 1) + orjson.dumps(annotation))

    def close(self) -> None:
        with self._file, self._annotations:
            self._file.write(b'],\n"annotations":[')
            self._annotations.seek(0)
            shutil.copyfileobj(self._annotations, self._file)
            self._file.write(b"]}\n")
