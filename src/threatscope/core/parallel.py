"""Work on many images at once, with a progress bar on a terminal."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import TypeVar

from threatscope.core.environment import cores
from threatscope.core.errors import ImageError
from threatscope.core.progress import with_progress

Item = TypeVar("Item")
Result = TypeVar("Result")

CHUNK_ITEMS, CHUNK_BYTES = 48, 32 << 20


def map_in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], doing: str = "", threads: int = 0
) -> Iterable[Result]:
    """`map` on all cores, in order. Only a few results wait at a time, so memory stays flat."""
    threads = threads or cores()

    def results() -> Iterator[Result]:
        waiting: deque[Future[Result]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            try:
                for item in items:
                    waiting.append(pool.submit(work, item))
                    if len(waiting) > 4 * threads:
                        yield waiting.popleft().result()
            except ImageError:  # What was read before the damage still counts.
                yield from (future.result() for future in takewhile(lambda own: not own.exception(), waiting))
                raise
            yield from (future.result() for future in waiting)

    return with_progress(results(), doing, len(items)) if doing and isinstance(items, Sized) else results()


def split_into_chunks(items: Iterable[Item], size_of: Callable[[Item], int], threads: int = 0) -> Iterator[list[Item]]:
    """Runs of items, bounded in number and in bytes. The last get shorter, so that `threads` finish together."""
    left, chunk, size = len(items) if threads and isinstance(items, Sized) else math.inf, [], 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if size >= CHUNK_BYTES or len(chunk) >= min(CHUNK_ITEMS, left / max(threads, 1)):
            yield chunk
            left, chunk, size = left - len(chunk), [], 0
    if chunk:
        yield chunk
