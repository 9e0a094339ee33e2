"""The `threatscope` command."""

import atexit
import errno
import gc
import os
import sys

from threatscope.cli.commands import create_app
from threatscope.core.errors import ThreatscopeError
from threatscope.core.logs import logging_to_stderr


def main() -> None:
    """Run the command. This is the one place where errors become messages and exit statuses."""
    # Our libraries make millions of objects as they load. Looking for cycles among them would take a quarter
    # of the start-up, and a second more at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        with logging_to_stderr():
            app = create_app(sys.argv[1] if len(sys.argv) > 1 else "")
            app()
    except ThreatscopeError as error:
        print(error, file=sys.stderr)
        sys.exit(error.status)
    except OSError as error:
        sys.exit(_describe_os_error(error))


def _describe_os_error(error: OSError) -> str:
    message = f"{error.strerror or error}."
    if error.filename:
        message = f"{os.fsdecode(error.filename)}: {message}"
    if error.errno == errno.ENOSPC:
        message += " Free some space and run the command again; finished work is kept."
    return message
