"""Commands that score and compare models."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from threatscope.cli import common
from threatscope.cli.common import Json, Model, open_project, print_json, print_lines, print_table

Truth = Annotated[str, typer.Argument(help="A COCO file, or a dataset in any format.")]
Split = Annotated[Literal["train", "val", "test"] | None, typer.Option(help="Score only this supplied split.")]
FirstCategory = Annotated[int, typer.Option(help="The category_id of a dataset's first class, unless it is COCO.")]
Resamples = Annotated[int, typer.Option(min=200, max=100_000, help="Of the bootstrap.")]


def score(
    truth: Truth,
    predictions: Annotated[Path, typer.Argument(help="A COCO results file.")],
    threshold: Annotated[
        float, typer.Option(min=0, max=1, help="The score that raises an alarm. Do not choose it on this data.")
    ] = 0.25,
    split: Split = None,
    first_category: FirstCategory = 1,
    context: common.Context = None,
    group: common.Group = None,
    resamples: Resamples = 1000,
    as_json: Json = False,
) -> None:
    """Score anyone's predictions as our own models are scored."""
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
        [[one["name"], one["pd"]["of"], one["map50"], one["pd"]["value"]] for one in parts],
    )
    print_lines(figures["notes"])


def compare(
    first: Model,
    second: Model,
    dataset: common.Dataset = None,
    resamples: Resamples = 1000,
    as_json: Json = False,
) -> None:
    """Compare two models on the same test images, and list the threats that only one catches."""
    from threatscope.datasets.dataset import Dataset
    from threatscope.datasets.storage import Shards
    from threatscope.evaluation.bounded_metrics import METRIC_TITLES
    from threatscope.evaluation.comparison import Comparison
    from threatscope.evaluation.scoring import evaluate_model
    from threatscope.runtime.detector import Detector

    project, params = open_project()
    detectors = Detector.load(first), Detector.load(second)
    dataset = common.dataset_for(params, dataset, [name for one in detectors for name in one.manifest.classes])
    test, original = (
        Dataset.load(project.derived(dataset, "split")).in_split("test"),
        Shards(project.derived(dataset, "original")),
    )
    before, after = (evaluate_model(detector, test, original) for detector in detectors)
    result = Comparison.from_results(before, after, resamples).as_json()
    result.update(first=first, second=second, dataset=dataset)
    if as_json:
        print_json(result)
        return
    verdict = (
        f"{result[result['better']]} has the higher mAP50"
        if result["better"]
        else "Neither has a significantly higher mAP50"
    )
    print_lines(
        [f"{verdict}, on {result['images']:,} {'synthetic ' * result['synthetic']}test images of {dataset}.", ""]
    )
    print_table(
        ["", first, second, "Change", "95% interval", "Threats"],
        [
            [
                f"{METRIC_TITLES[one['metric']]} {one['name']}",
                one["first"],
                one["second"],
                one["difference"],
                one["interval"],
                one["threats"],
            ]
            for one in result["differences"]
        ],
    )
    for side in ("first", "second"):
        own = result[f"only_{side}_catches"]
        print_lines(
            [
                "",
                f"Threats that only {result[side]} catches: {len(own):,}",
                *(f"  {one['class']} in {one['image']}" for one in own[:10]),
            ]
        )
    print_lines(result["notes"])
