"""Reads, hashes and writes files. A reader, or a crash, never finds half of a file that was written here."""

import hashlib
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from threatscope.core.errors import UsageError


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file under a hidden name and rename it, so that it appears whole. Its folder is made if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def defer_ctrl_c() -> Iterator[None]:
    """Hold Ctrl-C back until the end of the block, which should make a few quick changes that belong together."""
    pressed = []
    earlier_handler = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier_handler)
    if pressed:
        raise KeyboardInterrupt


def require_empty_folder(folder: Path) -> None:
    """Raise a `UsageError` unless `folder` is empty or does not exist."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty. Give a new folder.")


def rewrite_text_file(path: Path, text: str) -> None:
    """Replace the text of a file that the user edits too. Its line ends and its mode stay, and a link stays a link."""
    path = path.resolve()
    line_end = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
    mode = path.stat().st_mode
    write_atomically(path, text.replace("\n", line_end).encode())
    path.chmod(mode)


def write_json(path: Path, content: Any) -> None:
    """Write indented JSON atomically. NumPy's arrays and numbers are allowed."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
    write_atomically(path, orjson.dumps(content, option=options))


def read_json(path: Path) -> Any:
    """Return the content of a JSON file."""
    return orjson.loads(path.read_bytes())


def sha256_of(*paths: Path) -> str:
    """Return one hex digest for the files: the SHA-256 of their own SHA-256 digests, in the order given."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
