"""Work on many images at once, with a progress bar on a terminal."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], doing: str, total: int) -> Iterable[Item]:
    if not sys.stderr.isatty():
        return items
    return track(items, doing, total=total, console=Console(stderr=True), transient=True)
