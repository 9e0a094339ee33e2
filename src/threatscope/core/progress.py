"""A progress bar for long work. It appears only on a terminal, and only if the program has asked for the log."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from threatscope.core.logs import is_logging_to_stderr

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    """Return the same items, and move a bar of `total` steps as they are taken."""
    if not (is_logging_to_stderr() and sys.stderr.isatty()):
        return items

    from rich.console import Console
    from rich.progress import track

    return track(items, description, total=total, console=Console(stderr=True), transient=True)
