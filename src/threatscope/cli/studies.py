"""Commands that train many models to answer one question."""

import re
from typing import Annotated, Any

import typer

from threatscope.cli.common import Json, open_project, parse_pairs, print_json, print_lines, print_table

Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a `train` setting for all runs, such as steps=500."),
]


def _parse_changes(values: list[str] | None) -> dict[str, Any]:
    from threatscope.config.overrides import parse_value

    return {key: parse_value(text) for key, text in parse_pairs(values, "--set").items()}


def study(
    name: Annotated[
        str | None,
        typer.Argument(help="One of the papers' tables, or a name for your own grid. Leave out to list the tables."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The entry of params.yaml to start from. By default, the paper's.")
    ] = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="A `train` setting and its values, for your own grid.")
    ] = None,
    changes: Changes = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many times to train each row, with different seeds.")] = 3,
    as_json: Json = False,
) -> None:
    """Train and compare variations of a model: a paper's ablation or baselines, or your own grid."""
    from threatscope.config.overrides import parse_value
    from threatscope.pipeline.studies.tables import TABLES, choose_table

    if name is None:
        print_table(["Study", "Rows"], [[table, ", ".join(rows)] for table, rows in TABLES.items()])
        return
    values = {key: list(map(parse_value, text.split(","))) for key, text in parse_pairs(vary, "--vary").items()}
    project, params = open_project()
    table, model = choose_table(name, model, values, params.models)

    from threatscope.pipeline.studies.results import caption, results_table
    from threatscope.pipeline.studies.study import run_study

    rows = run_study(project, params, name, model, table, _parse_changes(changes), seeds)
    if as_json:
        print_json(rows)
        return
    print_table(*results_table(rows))
    print_lines(["", caption(rows), f"The table and its plot are in {project.relative(project.study(name))}."])


def search(
    model: Annotated[str, typer.Argument(help="A model in params.yaml.")],
    trials: Annotated[
        int, typer.Option(min=1, help="How many trials in all. Asking for more continues the search.")
    ] = 20,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=LOW..HIGH|A,B",
            help="A `train` setting and its range or values. By default, lr and weight_decay.",
        ),
    ] = None,
    changes: Changes = None,
    as_json: Json = False,
) -> None:
    """Search a model's training settings with Optuna, on validation data only."""
    from threatscope.config.overrides import parse_value
    from threatscope.pipeline.studies.search import DEFAULT_SPACE, distribution, run_search

    space = {
        key: distribution(list(map(parse_value, re.split(r"\.\.|,", text))), ".." in text)
        for key, text in parse_pairs(vary, "--vary").items()
    }
    result = run_search(*open_project(), model, space or DEFAULT_SPACE, _parse_changes(changes), trials)
    if as_json:
        print_json(result)
        return
    headings = list(result["trials"][0])
    print_table(
        headings,
        [
            [f"{value:.4g}" if isinstance(value := row.get(key), float) else value for key in headings]
            for row in result["trials"]
        ],
    )
    print(
        f"\nThe best reached a validation mAP50 of {result['val_map50']:.3f}. To use it, set in models.{model}.train:"
    )
    print_lines(
        f"  {key}: {value:.4g}" if isinstance(value, float) else f"  {key}: {value}"
        for key, value in result["best"].items()
    )
