"""Commands on datasets where they lie. They need no project."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import threatscope
from threatscope.cli.common import Json, SetAside, Source, print_lines, print_result
from threatscope.cli.read_options import parse_read_options, with_read_options


@with_read_options
def check(
    source: Source,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report to this file.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Read and validate any dataset, and look for duplicates and leaks."""
    result = threatscope.check(source, report=report, **parse_read_options(options))
    print_result(result, as_json)
    raise typer.Exit(0 if result.passed else 1)


@with_read_options
def convert(
    source: Source,
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    to: Annotated[Literal["coco", "yolo"], typer.Option(help="The format to write.")],
    set_aside: SetAside = None,
    **options: Any,
) -> None:
    """Write any dataset as COCO or YOLO, with its splits."""
    print_lines(threatscope.convert(source, out, to, set_aside=set_aside or [], **parse_read_options(options)))


def diff(
    old: Annotated[str, typer.Argument(help="A dataset's folder or zip, or NAME@REVISION in a project.")],
    new: Annotated[
        str | None,
        typer.Argument(help="The newer version, given in the same way. By default, the project's current data."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what changed between two versions of a dataset."""
    print_result(threatscope.diff(old, new), as_json)
