"""The `threatscope` command."""

import atexit
import errno
import gc
import os
import sys
from collections.abc import Callable

import typer

from threatscope.cli import datasets, evaluation, gate, models, projects, releases, scanning, studies, team
from threatscope.core.errors import ThreatscopeError
from threatscope.core.logs import logging_to_stderr

app = typer.Typer(
    help="From labelled screening images to a threat detector that you can defend putting into service.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _add_commands(heading: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(rich_help_panel=heading)(command)


_add_commands("Projects", projects.init, projects.sample, projects.add, projects.status, projects.upgrade)
_add_commands("Projects", projects.ui, projects.stage)
_add_commands("Datasets", datasets.check, datasets.convert, datasets.diff)
_add_commands("Models", models.model, models.explain, studies.study, studies.search)
_add_commands("Judging", evaluation.evaluate, evaluation.score, evaluation.compare, gate.gate)
_add_commands("Releases", releases.promote, releases.rollback, releases.history, releases.sync)
_add_commands("Releases", releases.audit, releases.restore)
_add_commands("In service", scanning.scan, scanning.serve, scanning.drift, scanning.export)
app.add_typer(team.app, name="team", rich_help_panel="Projects")


def main() -> None:
    """Run the command. This is the one place where errors become messages and exit statuses."""
    # Our libraries make millions of objects as they load. Looking for cycles among them would take a quarter
    # of the start-up, and a second more at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        with logging_to_stderr():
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
