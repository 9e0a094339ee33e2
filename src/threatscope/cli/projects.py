"""Commands that make, extend and describe a project."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import threatscope
from threatscope.cli.common import Json, Source, current_project, open_project, print_lines, print_result
from threatscope.cli.read_options import parse_read_options, with_read_options

Images = Annotated[int, typer.Option(min=50, help="Images in each of the sample's three datasets.")]


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path(),
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="xray|body|photos", help="Just this dataset and its model. Repeat for more."),
    ] = None,
    images: Images = 800,
) -> None:
    """Make a project: git, DVC, the pipeline, its settings and a generated sample."""
    threatscope.Project.create(folder, only=only or [], images=images)
    print(
        f"Made a project in {folder}. In it, run `dvc repro` to train on the sample, or "
        f"`threatscope add {only[0] if only else 'xray'} PATH` for your own data."
    )


def sample(images: Images = 800) -> None:
    """Generate any synthetic sample dataset that the project lacks."""
    from threatscope.pipeline.project.create import add_missing_samples

    paths, _ = open_project()
    print_lines(f"Generated the synthetic dataset {name}." for name in add_missing_samples(paths, images))


@with_read_options
def add(
    name: Annotated[
        str, typer.Argument(help="The dataset. It replaces the sample of that name, or extends your data.")
    ],
    source: Source,
    best_start: Annotated[
        bool, typer.Option(help="Give a dataset's first delivery a model with the best start for its kind of image.")
    ] = True,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Copy a dataset in, track it with DVC and write its entry in params.yaml."""
    read_options = parse_read_options(options)
    delivery = current_project().add(name, source, best_start=best_start, **read_options)
    print_result(delivery, as_json)
    if delivery.images and not as_json:
        print(_next_steps(delivery.models, delivery.best_model))


def _next_steps(models: list[str], best_model: str | None) -> str:
    lines = ["Next: dvc repro"]
    if len(models) > 1:
        lines[0] += f", which trains {', '.join(models[:-1])} and {models[-1]}. To train fewer, delete their entries."
    if best_model:
        lines.append(f"Then: threatscope promote {best_model}")
    return "\n".join(lines)


def status(as_json: Json = False) -> None:
    """Show the datasets, the stale stages, and each model's versions, challenger and champion."""
    print_result(current_project().status(), as_json)


def upgrade(as_json: Json = False) -> None:
    """Bring a project from an earlier version up to this one. Exits with 1 if a file still needs you."""
    result = current_project().upgrade()
    print_result(result, as_json)
    raise typer.Exit(0 if result.complete else 1)


def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Open MLflow's pages on the project's runs and models: on loopback, and with its telemetry off."""
    from threatscope.release.registry.ui import show_ui

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that MLflow's server is ended too.
    with suppress(KeyboardInterrupt):
        show_ui(*open_project(), port, lambda link: print(f"The runs are at {link}", flush=True))


def stage(name: str, target: Annotated[str, typer.Argument(help="A dataset or a model.")] = "") -> None:
    """Run one stage of the pipeline. `dvc repro` calls this."""
    from threatscope.pipeline.stages.dispatch import run_stage

    run_stage(open_project()[0], name, target)
