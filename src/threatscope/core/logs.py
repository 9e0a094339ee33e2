"""Shows the library's log. The library only logs, and each program decides whether to show that."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_HANDLER_NAME = "threatscope-stderr"


def is_logging_to_stderr() -> bool:
    """Return whether the program has asked for the log, and so allows the library to draw progress bars."""
    return any(handler.name == _HANDLER_NAME for handler in logging.getLogger("threatscope").handlers)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Print threatscope's progress messages and warnings during the block. Standard output is kept for results."""
    logger = logging.getLogger("threatscope")
    handler = logging.StreamHandler(sys.stderr)
    handler.name = _HANDLER_NAME
    earlier_level = logger.level
    earlier_propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    # Some of our libraries give the root logger a handler, which would print each message again.
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)
        logger.propagate = earlier_propagate
