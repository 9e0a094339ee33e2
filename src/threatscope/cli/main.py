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

COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Projects": [
        projects.init,
        projects.sample,
        projects.add,
        projects.status,
        projects.upgrade,
        projects.ui,
        projects.stage,
    ],
    "Datasets": [datasets.check, datasets.convert, datasets.diff],
    "Models": [models.model, models.explain, studies.study, studies.search],
    "Judging and promoting": [
        evaluation.evaluate,
        evaluation.score,
        evaluation.compare,
        gate.gate,
        releases.promote,
        releases.rollback,
        releases.history,
        releases.sync,
        releases.audit,
        releases.restore,
    ],
    "In service": [scanning.scan, scanning.serve, scanning.drift, scanning.export],
}

app = typer.Typer(
    help="From labelled screening images to a threat detector that you can defend putting into service.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for panel, commands in COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(team.app, name="team", rich_help_panel="Projects")


def main() -> None:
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
        where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        advice = (
            " Free some space and run the command again; finished work is kept." if error.errno == errno.ENOSPC else ""
        )
        sys.exit(f"{where}{error.strerror or error}.{advice}")
