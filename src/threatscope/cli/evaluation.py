"""Commands that score and compare models."""

import io
from pathlib import Path
from typing import Annotated, Any

import typer

import threatscope
from threatscope.cli import common
from threatscope.cli.common import Json, Model, current_project, print_json, print_lines, print_result, print_table
from threatscope.cli.read_options import parse_read_options, with_read_options
from threatscope.core.errors import UsageError
from threatscope.core.files import write_atomically

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@with_read_options
def evaluate(
    model: Model,
    source: common.Source,
    split: common.Split = None,
    set_aside: common.SetAside = None,
    prevalence: Annotated[
        float, typer.Option(min=1e-9, max=1 - 1e-9, help="The share of images with a threat in service.")
    ] = 0.01,
    resamples: common.Resamples = 1000,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Score a model, at its own thresholds, on any labelled dataset."""
    result = threatscope.evaluate(
        model,
        source,
        split=split,
        set_aside=set_aside or [],
        prevalence=prevalence,
        resamples=resamples,
        **parse_read_options(options),
    )
    print_result(result, as_json)


def score(
    truth: common.Truth,
    predictions: Annotated[Path, typer.Argument(help="A COCO results file.")],
    threshold: Annotated[
        float, typer.Option(min=0, max=1, help="The score that raises an alarm. Do not choose it on this data.")
    ] = 0.25,
    split: common.Split = None,
    first_category: common.FirstCategory = 1,
    context: common.Context = None,
    group: common.Group = None,
    resamples: common.Resamples = 1000,
    as_json: Json = False,
) -> None:
    """Score anyone's predictions with the metrics of `evaluate`."""
    from threatscope.evaluation.external_predictions import evaluate_results_file

    figures = evaluate_results_file(
        truth, predictions, threshold, split, first_category, context or [], group, resamples
    )
    if as_json:
        print_json(figures)
        return
    titles = {"map50": "mAP50", "map50_95": "mAP50-95", "pd": f"Pd at {threshold:g}", "pfa": f"Pfa at {threshold:g}"}
    print_table(
        [f"On {figures['images']:,} images", "Value", "95% interval"],
        [[title, figures[key], figures["intervals"][key]] for key, title in titles.items()],
    )
    print()
    parts = figures["classes"] + figures["slices"]
    print_table(
        ["Class or slice", "Threats", "mAP50", "Pd"],
        [[part["name"], part["pd"]["of"], part["map50"], part["pd"]["value"]] for part in parts],
    )
    print_lines(figures["notes"])


def compare(
    first: Model,
    second: Model,
    dataset: common.Dataset = None,
    resamples: common.Resamples = 1000,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Plot accuracy against images a second in this PNG, SVG or PDF file."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare two models' accuracy and speed on one test set, and list the threats that only one catches."""
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise UsageError(f"--plot takes a file that ends in .png, .svg or .pdf, but got {plot}.")
    comparison = current_project().compare(first, second, dataset=dataset, resamples=resamples)
    if plot:
        picture = io.BytesIO()
        comparison.plot().savefig(picture, format=plot.suffix.removeprefix("."), dpi=120)
        write_atomically(plot, picture.getvalue())
    print_result(comparison, as_json)
