"""Works on many images at once, in threads, with a bounded number of them in memory."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from threatscope.core.environment import cores
from threatscope.core.errors import ImageError
from threatscope.core.progress import with_progress

Item = TypeVar("Item")
Output = TypeVar("Output")

MAX_CHUNK_ITEMS = 48
MAX_CHUNK_BYTES = 32 * 2**20
PENDING_ITEMS_PER_THREAD = 4


def map_in_threads(
    function: Callable[[Item], Output], items: Iterable[Item], description: str = "", threads: int = 0
) -> Iterable[Output]:
    """Apply `function` to each item in `threads` threads, by default one a core, and yield the outputs in order.

    Only a few items are taken ahead, so memory stays flat. With a `description`, items that have a length get a
    progress bar.
    """
    outputs = _map_in_order(function, items, threads or cores())
    if description and isinstance(items, Sized):
        return with_progress(outputs, description, len(items))
    return outputs


def split_into_chunks(items: Iterable[Item], size_of: Callable[[Item], int], threads: int = 0) -> Iterator[list[Item]]:
    """Yield the items in order, in lists that are bounded in length and in bytes. `size_of` gives an item's bytes.

    If `threads` will share the chunks out and `items` has a length, the last chunks get shorter, so that all the
    threads finish together.
    """
    items_left = len(items) if threads and isinstance(items, Sized) else math.inf
    chunk: list[Item] = []
    chunk_bytes = 0
    for item in items:
        chunk.append(item)
        chunk_bytes += size_of(item)
        max_items = min(MAX_CHUNK_ITEMS, items_left / max(threads, 1))
        if chunk_bytes >= MAX_CHUNK_BYTES or len(chunk) >= max_items:
            yield chunk
            items_left -= len(chunk)
            chunk = []
            chunk_bytes = 0
    if chunk:
        yield chunk


def _map_in_order(function: Callable[[Item], Output], items: Iterable[Item], threads: int) -> Iterator[Output]:
    """Yield `function(item)` for each item, in order, from a pool of threads that works a few items ahead."""
    pending: deque[Future[Output]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > PENDING_ITEMS_PER_THREAD * threads:
                    yield pending.popleft().result()
        except ImageError:
            # A damaged video stops giving frames. Those that were read before the damage still count.
            for future in pending:
                if future.exception():
                    break
                yield future.result()
            raise
        for future in pending:
            yield future.result()
