"""Writes a JSON object whose lists can be appended to on disk, and which is valid JSON after every addition.

Each list is followed by spaces, and a new entry is written over them, on a line of its own. When a list has no room
left, the file is written afresh with twice the room, so the total work stays in proportion to the file's size.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from threatscope.serving.scanning.file_locks import is_stream, open_locked, open_replacement

LEAST_ROOM_BYTES = 16 << 10
BLOCK_BYTES = 1 << 20

Entries = Sequence[Mapping[str, Any]]


@dataclass
class _Extent:
    """Where a list's entries lie in the file, in bytes."""

    start: int = 0
    used: int = 0  # The length of the entries.
    room: int = 0  # The length of the entries and of the spaces after them.


class AppendableJson:
    """A JSON file that has the keys of `fixed`, of which there must be at least one, and then the `lists`.

    Any earlier file at `path` is replaced.
    """

    def __init__(self, path: Path, fixed: Mapping[str, Any], lists: Mapping[str, Entries]) -> None:
        self._stream = None
        if is_stream(path):  # A pipe cannot be rewritten, so it gets a copy of the finished file.
            self._stream = path.open("wb")
            self._scratch = tempfile.TemporaryDirectory()
            path = Path(self._scratch.name) / "buffer.json"
        self._path = path
        self._fixed_part = orjson.dumps(fixed)[:-1]  # Without the closing brace.
        self._file = open_locked(path)
        self._extents = {name: _Extent() for name in lists}
        self._rewrite({name: _encode_entries(entries, is_first=True) for name, entries in lists.items()})

    def extend(self, name: str, entries: Entries) -> None:
        """Append entries to the list `name`. They are in the file when this returns."""
        extent = self._extents[name]
        text = _encode_entries(entries, is_first=not extent.used)
        if extent.used + len(text) > extent.room:
            self._rewrite({name: text})
        elif text:
            self._file.seek(extent.start + extent.used)
            self._file.write(text)
            self._file.flush()
            extent.used += len(text)

    def close(self) -> None:
        """Write the file once more without its spare room, and unlock it."""
        self._rewrite({}, with_room=False)
        with self._file:
            if self._stream:
                with self._stream, self._scratch:
                    self._stream.writelines(self._read_blocks(0, self._file.tell()))

    def _rewrite(self, additions: Mapping[str, bytes], with_room: bool = True) -> None:
        """Replace the file with a copy in which each list has its `additions` and, if `with_room`, room for more."""
        extents = {}
        with open_replacement(self._path) as file:
            file.write(self._fixed_part)
            for name, before in self._extents.items():
                file.write(b",\n" + orjson.dumps(name) + b":[")
                start = file.tell()
                file.writelines(self._read_blocks(before.start, before.used))
                file.write(additions.get(name, b""))
                used = file.tell() - start
                spare = max(used, LEAST_ROOM_BYTES) if with_room else 0
                _write_spaces(file, spare)
                file.write(b"\n]")
                extents[name] = _Extent(start, used, used + spare)
            file.write(b"}\n")
        replaced = self._file
        self._file = file
        self._extents = extents
        replaced.close()

    def _read_blocks(self, start: int, length: int) -> Iterator[bytes]:
        for offset in range(0, length, BLOCK_BYTES):
            yield os.pread(self._file.fileno(), min(BLOCK_BYTES, length - offset), start + offset)


def read_appendable_json(path: Path) -> dict[str, Any] | None:
    """Return the content of such a file, without any entry that a kill cut short. None if it has other damage."""
    content = path.read_bytes()
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(content)
    # Only the last entry of a list can be cut short.
    parts = content.split(b"\n]")
    for index, part in enumerate(parts[:-1]):
        before, _, last = part.rpartition(b"\n")
        if last.startswith((b"{", b",")):
            try:
                orjson.loads(last.removeprefix(b","))
            except orjson.JSONDecodeError:
                parts[index] = before
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(b"\n]".join(parts))
    return None


def _encode_entries(entries: Entries, is_first: bool) -> bytes:
    """Return the entries one a line, each after a comma, except for the first of a list."""
    text = b"".join(b"\n," + orjson.dumps(entry) for entry in entries)
    return text.replace(b",", b"", 1) if is_first else text


def _write_spaces(file: BinaryIO, count: int) -> None:
    for written in range(0, count, BLOCK_BYTES):
        file.write(b" " * min(BLOCK_BYTES, count - written))
