"""Sends threatscope's log to the running flow, so that Prefect's UI shows it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prefect import get_run_logger
from prefect.exceptions import MissingContextError


class _RunLogHandler(logging.Handler):
    """Passes each message to the task that logged it, or else to the flow."""

    def __init__(self) -> None:
        super().__init__()
        self._flow_logger = get_run_logger()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            run_logger = get_run_logger()
        except MissingContextError:  # Prefect does not know the threads that the library starts.
            run_logger = self._flow_logger
        run_logger.log(record.levelno, "%s", self.format(record))


@contextmanager
def log_to_flow_run() -> Iterator[None]:
    """Send threatscope's progress messages and warnings to the log of the current flow run, during the block."""
    library_logger = logging.getLogger("threatscope")
    if any(isinstance(handler, _RunLogHandler) for handler in library_logger.handlers):
        yield  # An enclosing block does it already.
        return
    handler = _RunLogHandler()
    earlier_level = library_logger.level
    earlier_propagate = library_logger.propagate
    library_logger.addHandler(handler)
    library_logger.setLevel(logging.INFO)
    library_logger.propagate = False  # Prefect prints the run's log, and would print each message again.
    try:
        yield
    finally:
        library_logger.removeHandler(handler)
        library_logger.setLevel(earlier_level)
        library_logger.propagate = earlier_propagate
