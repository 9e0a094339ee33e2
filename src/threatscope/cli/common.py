"""What the commands share: options, the open project, and printing."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import orjson
import typer

from threatscope.core.errors import UsageError, format_list

if TYPE_CHECKING:
    from threatscope.config.params import Params
    from threatscope.config.paths import ProjectPaths

Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Model = Annotated[str, typer.Argument(help="NAME (its champion), NAME@ALIAS, NAME/VERSION or a bundle's folder.")]
Source = Annotated[str, typer.Argument(metavar="PATH", help="A folder, a zip or an s3:// prefix.")]

Dataset = Annotated[str | None, typer.Option(help="The dataset to score on. By default, the one with its classes.")]

Format = Annotated[
    str | None,
    typer.Option("--format", help="The labels' format, such as yolo, coco, voc or cvat, if the folder has several."),
]
Group = Annotated[str | None, typer.Option(help="The column whose images stay in one split, such as person.")]
Unit = Annotated[str | None, typer.Option(help="The column whose images get one decision, such as bag.")]
Slices = Annotated[list[str] | None, typer.Option("--slice", help="A column to report by. Repeat for more.")]
Context = Annotated[list[str] | None, typer.Option(help="A class that is no threat, such as person. Repeat for more.")]
Rename = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Rename or merge a class. OLD may be * for all other threats."),
]
Table = Annotated[str | None, typer.Option(help="A CSV file with more columns for each image.")]
Pattern = Annotated[
    str | None, typer.Option(help="A regular expression on file names, whose named groups become columns.")
]
Unlabelled = Annotated[
    str | None,
    typer.Option(metavar="set-aside|clean", help="What an image without labels is. By default it is set aside."),
]
Labels = Annotated[
    str | None,
    typer.Option(
        metavar="model|confirmed", help="That a model made the labels, or that a person has checked them all."
    ),
]


def ingest_options(rename: list[str] | None, **given: Any) -> dict[str, Any]:
    """The `ingest` settings that the user gave."""
    from threatscope.config.datasets import Ingest
    from threatscope.core.errors import ThreatscopeError

    options = {key: value for key, value in (given | {"rename": pairs(rename, "--rename")}).items() if value}
    try:
        Ingest.parse(options, "Options")
    except ThreatscopeError as error:
        raise UsageError(str(error)) from None
    return options


def pairs(given: list[str] | None, option: str) -> dict[str, str]:
    if bad := [entry for entry in given or [] if not re.fullmatch(r"[^=]+=.+", entry)]:
        raise UsageError(f"{option} takes KEY=VALUE, but got {bad[0]!r}.")
    return dict(entry.split("=", 1) for entry in given or [])


def open_project() -> tuple["ProjectPaths", "Params"]:
    """Also undoes an interrupted `add`, and tells DVC if the code or the store is another than last time."""
    from threatscope.config.params import load_params
    from threatscope.config.paths import ProjectPaths
    from threatscope.config.tracking import tracking_uri
    from threatscope.pipeline.installation import link_installation
    from threatscope.pipeline.project.gitignore import ignore_outputs
    from threatscope.pipeline.project.transaction import undo_interrupted_add
    from threatscope.release.registry.store_identity import forget_other_store

    project = ProjectPaths.current()
    undo_interrupted_add(project)
    ignore_outputs(project)
    params = load_params(project.params)
    link_installation(project)
    forget_other_store(project, tracking_uri(project, params.tracking))
    return project, params


def dataset_for(params: "Params", given: str | None, classes: Iterable[str]) -> str:
    known = set(classes)
    fitting = [name for name, own in params.datasets.items() if known <= set(own.ingest.classes or known)]
    fitting = [given] if given else fitting or list(params.datasets)
    if len(fitting) != 1:
        raise UsageError(f"Say which dataset to score on, with --dataset: {format_list(fitting)}.")
    params.dataset(fitting[0])
    return fitting[0]


def print_json(value: Any) -> None:
    print(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode(), flush=True)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(_harmless(line), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(headings), *([_harmless(_cell(value)) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    if isinstance(value, list):
        return " to ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:.3f}"
    if type(value) is int:
        return f"{value:,}"
    return "-" if value is None else str(value)


def _harmless(text: str) -> str:
    """Names from files must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
