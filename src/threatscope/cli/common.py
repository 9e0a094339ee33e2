"""What the commands share: arguments, the open project, and printing."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import orjson
import typer

from threatscope.core.display import Displayable, Table, escape_control_characters
from threatscope.core.errors import UsageError

if TYPE_CHECKING:
    from threatscope.api.project import Project
    from threatscope.config.params import Params
    from threatscope.config.paths import ProjectPaths

Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Model = Annotated[
    str, typer.Argument(help="NAME (its champion), NAME@ALIAS, NAME/VERSION, a bundle or a lane's folder.")
]
Source = Annotated[str, typer.Argument(metavar="PATH", help="A folder, a zip or an s3:// prefix.")]
Dataset = Annotated[str | None, typer.Option(help="The dataset to score on. By default, the one with its classes.")]
Split = Annotated[Literal["train", "val", "test"] | None, typer.Option(help="Score only this supplied split.")]
SetAside = Annotated[list[str] | None, typer.Option(metavar="RULE", help="Leave out the images that break this rule.")]
Resamples = Annotated[int, typer.Option(min=200, max=100_000, help="How many resamples the bootstrap draws.")]
Truth = Annotated[str, typer.Argument(help="A COCO file, or a dataset in any format.")]
FirstCategory = Annotated[int, typer.Option(help="The category_id of a dataset's first class, unless it is COCO.")]
Context = Annotated[list[str] | None, typer.Option(help="A class that is no threat, such as person. Repeat for more.")]
Group = Annotated[str | None, typer.Option(help="The column whose images stay in one split, such as person.")]
Slices = Annotated[list[str] | None, typer.Option("--slice", help="A column to report by. Repeat for more.")]


def parse_pairs(values: list[str] | None, option: str) -> dict[str, str]:
    """Turn the KEY=VALUE values of a repeated option into a dictionary."""
    pairs = {}
    for text in values or []:
        if not re.fullmatch(r"[^=]+=.+", text):
            raise UsageError(f"{option} takes KEY=VALUE, but got {text!r}.")
        key, _, value = text.partition("=")
        pairs[key] = value
    return pairs


def current_project() -> "Project":
    """Return the project around the current folder."""
    from threatscope.api.project import Project

    return Project.open()


def open_project() -> tuple["ProjectPaths", "Params"]:
    """Return the current project's paths and settings, for the commands that `Project` has no method for."""
    from threatscope.config.paths import ProjectPaths
    from threatscope.pipeline.project.opening import prepare_for_work

    paths = ProjectPaths.current()
    return paths, prepare_for_work(paths)


def print_result(result: Displayable, as_json: bool) -> None:
    """Print one of the API's results, as JSON or for a reader."""
    if as_json:
        print_json(result.as_json())
    else:
        print(result, flush=True)


def print_json(value: Any) -> None:
    """Print `value` as one line of JSON."""
    print(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode(), flush=True)


def print_lines(lines: Iterable[str]) -> None:
    """Print each line as soon as it is known, with its control characters escaped."""
    for line in lines:
        print(escape_control_characters(line), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows in aligned columns."""
    print(Table(headings, rows))
