"""Commands that make, extend and describe a project."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from threatscope.cli import common
from threatscope.cli.common import Json, Source, open_project, print_json, print_lines, print_table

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
    from threatscope.pipeline.project.create import create

    create(folder, images, only or [])
    print(
        f"Made a project in {folder}. In it, run `dvc repro` to train on the sample, or "
        f"`threatscope add {only[0] if only else 'xray'} PATH` for your own data."
    )


def sample(images: Images = 800) -> None:
    """Generate those of the sample's datasets that the project lacks."""
    from threatscope.pipeline.project.create import add_missing_samples

    print_lines(f"Generated the synthetic dataset {name}." for name in add_missing_samples(open_project()[0], images))


def add(
    name: Annotated[
        str, typer.Argument(help="The dataset. It replaces the sample of that name, or extends your data.")
    ],
    source: Source,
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
) -> None:
    """Copy a dataset in, track it with DVC and write its entry in params.yaml."""
    from threatscope.datasets.ingestion.model_labels import is_from_model
    from threatscope.pipeline.project.adding import add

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
    project, params = open_project()
    added = add(project, name, source, options)
    if added.reading is None:
        advice = f"Their labels are marked `{labels}`." if labels else "To change how they are read, edit params.yaml."
        print(f"{name} has these very files already. {advice}")
        return
    entries = added.reading.entries.values()
    lines = [f"Added {len(entries):,} images to {name}, read as {added.reading.formats[0]}."]
    if added.new_classes:
        lines.append(f"New classes: {', '.join(added.new_classes)}.")
    if added.settings.group:
        lines.append(f"The images of one {added.settings.group} stay in one split.")
    lines.append(f"Context classes, which raise no alarm: {', '.join(added.settings.context) or 'none'}.")
    if bare := sum(not entry.labelled for entry in entries):
        lines.append(f"{bare:,} have no labels, and will be set aside.")
    if chosen := sum(labels == "model" or is_from_model(*image) for image in added.reading.entries.items()):
        lines.append(f"A model chose or labelled {chosen:,}, so by default they are used for training only.")
    if errors := [finding for finding in added.reading.findings if finding.severity == "error"]:
        lines.append(f"The labels have {len(errors):,} errors, which will stop `validate`. The first: {errors[0]}")
    if added.retuned:
        lines.append(
            f"{', '.join(added.retuned)}: the recipe is now `tuned`. "
            "Set train.minutes in params.yaml for a time budget."
        )
    if all(model.train.dataset != name for model in params.models.values()):
        lines.append(
            f"No model trains on it yet. In params.yaml, set a model's train.dataset to {name}, or copy an entry."
        )
    print_lines([*lines, "Next: dvc repro"])


def status(as_json: Json = False) -> None:
    """Show the datasets, the stale stages, and each model's versions, challenger and champion."""
    from threatscope.datasets.dataset import Dataset
    from threatscope.datasets.summary import describe_dataset, summarise
    from threatscope.pipeline.dvc import stale_stages
    from threatscope.release.audit_log.record import Record
    from threatscope.release.audit_log.status import model_status, notices
    from threatscope.release.registry.store_identity import forget_other_store

    project, params = open_project()
    folders = {name: project.derived(name, "split") for name in params.datasets}
    datasets = {name: Dataset.load(folder) if folder.is_dir() else None for name, folder in folders.items()}
    records = [Record(project, params.tracking, name) for name in params.models]
    models = {record.name: model_status(record) for record in records}
    if records and records[0].catalogue.has_store:
        store = records[0].catalogue.store
        with store.translate_errors():
            forget_other_store(project, store.uri, store.identity())
    stale = stale_stages(project)
    if as_json:
        print_json(
            {
                "datasets": {name: dataset and summarise(dataset) for name, dataset in datasets.items()},
                "stale": stale,
                "models": models,
            }
        )
        return
    print_table(
        ["Dataset", "Contents"],
        [[name, describe_dataset(dataset) if dataset else "not split yet"] for name, dataset in datasets.items()],
    )
    print()
    print_table(
        ["Model", "Dataset", "Versions", "Challenger", "Champion"],
        [
            [name, params.models[name].train.dataset, len(model["versions"]), model["challenger"], model["champion"]]
            for name, model in models.items()
        ],
    )
    print(f"\nStale: {', '.join(stale)}. Run `dvc repro`." if stale else "\nAll stages are up to date.")
    print_lines(notice for record in records for notice in notices(record))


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
