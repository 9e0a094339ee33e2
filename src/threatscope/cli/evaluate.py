"""The command that scores a model on any labelled dataset. It needs no project."""

from typing import Annotated, Literal

import typer

from threatscope.cli import common
from threatscope.cli.common import Json, Model, Source, print_json, print_lines, print_table


def evaluate(
    model: Model,
    source: Source,
    split: Annotated[
        Literal["train", "val", "test"] | None, typer.Option(help="Score only this supplied split.")
    ] = None,
    set_aside: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Leave out the images that break this rule.")
    ] = None,
    group: common.Group = None,
    context: common.Context = None,
    unit: common.Unit = None,
    slices: common.Slices = None,
    rename: common.Rename = None,
    table: common.Table = None,
    pattern: common.Pattern = None,
    unlabelled: common.Unlabelled = None,
    labels: common.Labels = None,
    label_format: common.Format = None,
    prevalence: Annotated[
        float, typer.Option(min=1e-9, max=1 - 1e-9, help="The share of images with a threat in service.")
    ] = 0.01,
    resamples: Annotated[int, typer.Option(min=200, max=100_000, help="Of the bootstrap.")] = 1000,
    as_json: Json = False,
) -> None:
    """Score a model, at its own thresholds, on any labelled dataset."""
    from threatscope.config.evaluation import Evaluate
    from threatscope.evaluation.external_dataset import evaluate_folder
    from threatscope.release.lineage.training_data import load_seen_images
    from threatscope.runtime.detector import Detector

    options = common.ingest_options(
        rename,
        group=group,
        context=context,
        unit=unit,
        slices=slices,
        table=table,
        pattern=pattern,
        unlabelled=unlabelled,
        labels=labels,
        format=label_format,
    )
    settings = Evaluate(prevalence=prevalence, resamples=resamples)
    detector = Detector.load(model)
    seen = load_seen_images(detector.version, detector.bundle)
    figures = evaluate_folder(detector, source, options, settings, split, set_aside or [], seen)
    if as_json:
        print_json(figures)
        return

    rows = [
        [title, figures[key], figures["intervals"][key], None]
        for key, title in (("map50", "mAP50"), ("map50_95", "mAP50-95"))
    ]
    if unit:
        rates = {"pd": "Pd", "pd_units": f"Pd by {unit}", "pfa": f"Pfa by {unit}", "pfa_images": "Pfa by image"}
    else:
        rates = {"pd": "Pd", "pfa": "Pfa"}
    for decision in figures["decisions"]:
        for key, title in rates.items():
            rate = decision[key]
            counts = f"{rate['count']:,} of {rate['of']:,}"
            rows.append([f"{title} at {decision['decision']}", rate["value"], rate["interval"], counts])
    print_table([f"On {figures['images']:,} images", "Value", "95% interval", "Count"], rows)
    print()
    print_table(
        ["Class or slice", "Threats", "mAP50", "Pd", "Pfa"],
        [
            [part["name"], part["pd"]["of"], part["map50"], part["pd"]["value"], part.get("pfa", {}).get("value")]
            for part in figures["classes"] + figures["slices"]
        ],
    )
    print_lines(["", *figures["notes"]])
