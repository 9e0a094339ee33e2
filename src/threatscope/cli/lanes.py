"""Commands that take a champion to a lane with no registry. All but `ship` work in the small runtime install."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from threatscope.cli.common import Json, current_project, print_json, print_lines, print_result, print_table

if TYPE_CHECKING:
    from threatscope.runtime.lane.status import LaneStatus

app = typer.Typer(help="Install shipped models on a machine that has no registry.", no_args_is_help=True)

LaneFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The lane's folder. `scan` and `serve` take it too.")]


def ship(
    name: Annotated[str, typer.Argument(help="A model. Only its champion can be shipped.")],
    file: Annotated[Path, typer.Argument(help="The file to write, such as gema.zip.")],
    as_json: Json = False,
) -> None:
    """Write a model's champion and its record as one file, for `lane install`."""
    print_result(current_project().ship(name, file), as_json)


@app.command()
def install(
    file: Annotated[Path, typer.Argument(help="A file that `threatscope ship` wrote.")],
    folder: LaneFolder,
    sha256: Annotated[
        str | None, typer.Option("--sha256", metavar="HASH", help="The file's SHA-256, as `ship` printed it.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Install a release that this lane has rolled back.")] = False,
    as_json: Json = False,
) -> None:
    """Check a shipped file, and put its model into service. A running server follows without a restart."""
    from threatscope.runtime.lane.installing import install_shipment
    from threatscope.runtime.lane.status import read_status

    changed = install_shipment(file, folder, sha256, again)
    lane_status = read_status(folder)
    if as_json:
        print_json({"changed": changed, **lane_status.as_json()})
    else:
        print_lines([f"Installed {file}." if changed else f"{file} is installed already.", *lane_status.describe()])


@app.command()
def rollback(
    folder: LaneFolder,
    reason: Annotated[str | None, typer.Option(help="Why you do this. It is kept in the lane's history.")] = None,
    as_json: Json = False,
) -> None:
    """Put the lane's previous release back into service, unless the record has withdrawn it."""
    from threatscope.runtime.lane.rollback import roll_back
    from threatscope.runtime.lane.status import read_status

    roll_back(folder, reason)
    lane_status = read_status(folder)
    if as_json:
        print_json(lane_status.as_json())
    else:
        print_lines(["Rolled back.", *lane_status.describe()])


@app.command()
def status(folder: LaneFolder, as_json: Json = False) -> None:
    """Show what the lane has in service, and who installed or rolled back what. Exits with 1 if it is damaged."""
    from threatscope.runtime.lane.status import read_status

    lane_status = read_status(folder)
    if as_json:
        print_json(lane_status.as_json())
    else:
        print_lines([*lane_status.describe(), ""])
        _print_history(lane_status)
    raise typer.Exit(1 if lane_status.damage else 0)


def _print_history(lane_status: "LaneStatus") -> None:
    rows = [
        [event.when, event.action, event.release.name, event.release.bundle_sha256[:12], event.who, event.reason]
        for event in lane_status.state.history
    ]
    print_table(["When", "Action", "In service", "Bundle", "Who", "Reason"], rows)
