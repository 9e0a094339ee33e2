"""The options that say how to read a dataset, declared once for every command that reads one."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, cast

import typer

from threatscope.api.options import ReadOptions
from threatscope.cli.common import Context, Group, Slices, parse_pairs

# By their names in `ReadOptions`.
_OPTIONS = {
    "group": Group,
    "context": Context,
    "unit": Annotated[str | None, typer.Option(help="The column whose images get one decision, such as bag.")],
    "slices": Slices,
    "rename": Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Rename or merge a class. OLD may be * for all other threats."),
    ],
    "table": Annotated[str | None, typer.Option(help="A CSV file with more columns for each image.")],
    "pattern": Annotated[
        str | None, typer.Option(help="A regular expression on file names, whose named groups become columns.")
    ],
    "unlabelled": Annotated[
        str | None,
        typer.Option(
            metavar="set-aside|clean",
            help="Whether an image without labels is set aside (the default) or taken as clean.",
        ),
    ],
    "labels": Annotated[
        str | None,
        typer.Option(
            metavar="model|confirmed", help="Say that a model made the labels, or that a person has checked them all."
        ),
    ],
    "format": Annotated[
        str | None, typer.Option(help="The labels' format, such as yolo, coco, voc or cvat, if the folder has several.")
    ],
}


def with_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that ends in `**options` all the options above. Typer reads them from its signature."""
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    for name, annotation in _OPTIONS.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


def parse_read_options(options: dict[str, Any]) -> ReadOptions:
    """Turn such a command's `options` into the API's, which checks their values."""
    return cast(ReadOptions, options | {"rename": parse_pairs(options["rename"], "--rename")})
