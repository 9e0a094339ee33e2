"""Commands on datasets. `check` and `convert` need no project."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from threatscope.cli import common
from threatscope.cli.common import Json, Source, open_project, print_json, print_lines, print_table
from threatscope.core.errors import UsageError
from threatscope.core.files import require_empty_folder, write_atomically


def check(
    source: Source,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report to this file.")] = None,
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
    as_json: Json = False,
) -> None:
    """Read and validate any dataset, and look for copies and leaks."""
    from threatscope.datasets.external import open_and_check
    from threatscope.datasets.report import dataset_report
    from threatscope.datasets.summary import describe_dataset, describe_findings, summarise
    from threatscope.io.images import decode, read_image_file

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
    with open_and_check(source, options) as (folder, dataset):
        if report:
            page = dataset_report(
                source, dataset, lambda image: decode(read_image_file(folder / image["name"]), strict=False)
            )
            write_atomically(report, page.encode())
    summary = summarise(dataset)
    if as_json:
        print_json(
            summary
            | {"format": dataset.info.read_as, "findings": [finding._asdict() for finding in dataset.list_findings()]}
        )
    else:
        print_lines(
            [
                f"{describe_dataset(dataset)}. Read as {', '.join(dataset.info.read_as)}; "
                f"{summary['clean']:,} images are clean.",
                "",
            ]
        )
        print_table(["Class", "Boxes"], summary["classes"].items())
        print_lines(["", *(describe_findings(dataset.list_findings(), examples=3) or ["No findings."])])
    raise typer.Exit(1 if dataset.list_findings("error") else 0)


def convert(
    source: Source,
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    to: Annotated[Literal["coco", "yolo"], typer.Option(help="The format to write.")],
    set_aside: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Leave out the images that break this rule.")
    ] = None,
    group: common.Group = None,
    unit: common.Unit = None,
    slices: common.Slices = None,
    rename: common.Rename = None,
    table: common.Table = None,
    pattern: common.Pattern = None,
    unlabelled: common.Unlabelled = None,
    labels: common.Labels = None,
    label_format: common.Format = None,
) -> None:
    """Write any dataset as COCO or YOLO, with its splits."""
    from threatscope.datasets.convert import convert
    from threatscope.datasets.external import open_and_check, refuse_errors
    from threatscope.datasets.summary import describe_dataset, describe_findings

    options = common.ingest_options(
        rename,
        group=group,
        unit=unit,
        slices=slices,
        table=table,
        pattern=pattern,
        unlabelled=unlabelled,
        labels=labels,
        format=label_format,
    )
    require_empty_folder(out)
    if out.resolve().is_relative_to(Path(source).resolve()):
        raise UsageError(f"{out} is inside {source}, which is never written to. Give a folder elsewhere.")
    with open_and_check(source, options, set_aside or []) as (folder, dataset):
        refuse_errors(dataset)
        notes = convert(dataset, folder, out, to)
    print_lines(
        [f"Wrote {out} as {to}: {describe_dataset(dataset)}.", *describe_findings(dataset.list_findings()), *notes]
    )


def diff(
    old: Annotated[str, typer.Argument(help="A dataset's folder or zip, or NAME@REVISION in a project.")],
    new: Annotated[
        str | None, typer.Argument(help="The same, or NAME for the project's data now, which is the default.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what changed between two versions of a dataset."""
    from threatscope.core.errors import format_list
    from threatscope.datasets.dataset import Dataset
    from threatscope.datasets.diff import diff
    from threatscope.datasets.external import read_dataset
    from threatscope.pipeline.project.revisions import dataset_at

    def in_project(given: str) -> Dataset:
        project, params = open_project()
        name, _, revision = given.partition("@")
        params.dataset(name)
        return dataset_at(project, name, revision or None)

    def load(given: str) -> Dataset:
        # A revision may hold a slash, as `origin/main` does, but a dataset's name cannot.
        is_path = Path(given).exists() or "/" in given.partition("@")[0]
        return read_dataset(given) if is_path else in_project(given)

    if new is None and "@" not in old:
        raise UsageError("Give two versions, such as `diff xray@HEAD xray` or `diff OLD_FOLDER NEW_FOLDER`.")
    changes = diff(load(old), load(new) if new else in_project(old.partition("@")[0]))
    if as_json:
        print_json(changes)
        return
    classes, context = changes.pop("classes"), changes.pop("context", None)
    lines = [
        f"{kind.replace('_', ' ')} ({len(own):,}): "
        + format_list((one if isinstance(one, str) else f"{one['image']} (was {one['was']})" for one in own), 5)
        for kind, own in changes.items()
        if own
    ]
    lines += [f"class {name}: {counts['was']:,} boxes, now {counts['now']:,}" for name, counts in classes.items()]
    if context:
        lines.append(f"context: {format_list(context['was'])}, now {format_list(context['now'])}")
    print_lines(lines or ["No differences."])
