"""Keeps what OpenVINO has compiled, so that another thread or a later run need not compile the same shape again.

OpenVINO has a cache of its own, but that one has no limit on its size. Here each file also starts with a checksum,
because damaged weights would give wrong scores without any error.
"""

import hashlib
import logging
import os
import stat
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from threatscope.core.environment import cache_folder
from threatscope.core.files import write_atomically

logger = logging.getLogger(__name__)

MAX_CACHE_BYTES = 2**30  # Beyond this, the files that were used longest ago are deleted.
MAX_GRAPH_BYTES = 2**25  # Each shape has a copy of the weights, so a larger network's shapes would not all fit.
CHECKSUM_BYTES = 32

_WRITING = threading.Lock()  # A process's threads would share the name of a partial file.


def cache_key(parts: Iterable[object]) -> str:
    """Return the name under which to keep a graph that is decided by all of `parts`."""
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()


def read_compiled(key: str) -> bytes | None:
    """Return the compiled graph that is kept under `key`, or None if there is none that is whole."""
    try:
        path = _private_folder() / key
        stored = path.read_bytes()
    except OSError:
        return None
    graph = stored[CHECKSUM_BYTES:]
    if stored[:CHECKSUM_BYTES] != _checksum(key, graph):
        return None
    with suppress(OSError):
        path.touch()
    return graph


def keep_compiled(key: str, graph: bytes) -> None:
    """Keep a compiled graph under `key`. A cache that cannot be written only makes the next start slower."""
    try:
        with _WRITING:
            write_atomically(_private_folder() / key, _checksum(key, graph) + graph)
            _delete_oldest()
    except OSError as error:
        logger.debug("A compiled graph could not be kept: %s", error)


def _private_folder() -> Path:
    """Return the cache's folder, or raise `PermissionError`. Whoever can write to it decides what a model says."""
    folder = cache_folder() / "compiled"
    folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    status = folder.stat()
    if stat.S_IMODE(status.st_mode) != stat.S_IRWXU or status.st_uid != os.getuid():
        raise PermissionError(f"{folder} is not this user's alone.")
    return folder


def _checksum(key: str, graph: bytes) -> bytes:
    """It covers the key too, so that a file under another's name is never taken for that one."""
    return hashlib.sha256(key.encode() + graph).digest()


def _delete_oldest() -> None:
    statuses = {path: path.stat() for path in _private_folder().iterdir()}
    kept_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns, reverse=True):
        kept_bytes += statuses[path].st_size
        if kept_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
