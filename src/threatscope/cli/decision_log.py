"""The command `log`, and the options by which other commands choose the decision log."""

import hashlib
from pathlib import Path
from typing import Annotated

import typer

from threatscope.cli.common import Json, print_json, print_lines
from threatscope.cli.result_lines import result_lines
from threatscope.core.errors import ThreatscopeError, UsageError, format_list

DECISION_NAMES = ("clear", "review", "alarm", "error")

LogFolder = Annotated[
    Path | None,
    typer.Option(
        "--log",
        metavar="DIR",
        help="The decision log's folder. By default THREATSCOPE_LOG, or else ~/.local/state/threatscope/decisions.",
    ),
]
NoLog = Annotated[bool, typer.Option("--no-log", help="Keep no decision log.")]


def choose_log_folder(folder: Path | None, no_log: bool, by_default: bool = True) -> Path | None:
    """Return the folder that `--log` and `--no-log` ask for, or None if no log is to be kept."""
    from threatscope.serving.decision_log.files import default_folder

    if folder and no_log:
        raise UsageError("Give --log or --no-log, and not both.")
    if no_log or not (folder or by_default):
        return None
    return folder or default_folder()


def log(
    name: Annotated[str, typer.Argument(help="A bag's, a file's or a source's name; or an answer's id.")] = "",
    day: Annotated[str | None, typer.Option(metavar="DATE", help="Only this day, in UTC: 2027-03-01.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="A day, or 2027-03-01T14:30+01:00.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="A day, which is included, or a moment.")] = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="Only this file, under whatever name.")] = None,
    decision: Annotated[list[str] | None, typer.Option(help="Only this decision. Repeat for more.")] = None,
    folder: LogFolder = None,
    as_json: Json = False,
) -> None:
    """Find what was said about a bag, an image or a day in the decision log. Exits with 1 if nothing is found."""
    from threatscope.serving.decision_log.files import default_folder
    from threatscope.serving.decision_log.search import Query, find_entries, parse_period

    if day and (since or until):
        raise UsageError("Give --day, or else --since and --until.")
    if unknown := set(decision or []) - set(DECISION_NAMES):
        raise UsageError(f"--decision is {format_list(sorted(unknown))}, but must be: {format_list(DECISION_NAMES)}.")
    first = day or since
    last = day or until
    query = Query(
        name,
        hashlib.sha256(image.read_bytes()).hexdigest() if image else None,
        decision or (),
        start=parse_period(first)[0] if first else None,
        end=parse_period(last)[1] if last else None,
    )
    if query.start and query.end and query.start >= query.end:
        raise UsageError("That is no stretch of time. --day takes a date alone, and --since must come before --until.")
    folder = folder or default_folder()
    has_found = False
    for entry in find_entries(folder, query):
        has_found = True
        if as_json:
            print_json(entry)
        else:
            first_line, *details = result_lines(entry)
            print_lines([f"{entry['time'][:19]}Z  {entry['model']}  {first_line}", *details])
    if not has_found:
        raise ThreatscopeError(f"The decision log in {folder} has no such entry.")
