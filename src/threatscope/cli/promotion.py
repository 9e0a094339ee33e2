"""Commands that judge models, and put them into service or take them out."""

from datetime import UTC, datetime, time
from pathlib import Path
from typing import Annotated, Literal

import typer

from threatscope.cli import common
from threatscope.cli.common import Json, Model, open_project, print_json, print_lines, print_table
from threatscope.errors import UsageError

Reason = Annotated[str | None, typer.Option(help="Why, for the record.")]
Resamples = Annotated[int, typer.Option(min=200, max=100_000, help="Of the bootstrap.")]


def score(
    truth: Annotated[str, typer.Argument(help="A COCO file, or a dataset in any format.")],
    predictions: Annotated[Path, typer.Argument(help="A COCO results file.")],
    threshold: Annotated[
        float, typer.Option(min=0, max=1, help="The score that raises an alarm. Do not choose it on this data.")
    ] = 0.25,
    split: Annotated[
        Literal["train", "val", "test"] | None, typer.Option(help="Score only this supplied split.")
    ] = None,
    first_category: Annotated[
        int, typer.Option(help="The category_id of a dataset's first class, unless it is COCO.")
    ] = 1,
    context: common.Context = None,
    group: common.Group = None,
    resamples: Resamples = 1000,
    as_json: Json = False,
) -> None:
    """Score anyone's predictions as our own models are scored."""
    from threatscope.evaluation.results_file import score

    figures = score(truth, predictions, threshold, split, first_category, context or [], group, resamples)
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
    from threatscope.api import Detector
    from threatscope.data.dataset import Dataset
    from threatscope.data.shards import Shards
    from threatscope.evaluation.comparison import TITLES, Comparison
    from threatscope.inference.scoring import evidence_on

    project, params = open_project()
    detectors = Detector.load(first), Detector.load(second)
    dataset = common.dataset_for(params, dataset, [name for one in detectors for name in one.manifest.classes])
    test, original = (
        Dataset.load(project.derived(dataset, "split")).part("test"),
        Shards(project.derived(dataset, "original")),
    )
    before, after = (evidence_on(detector, test, original) for detector in detectors)
    result = Comparison.of(before, after, resamples).as_json()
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
                f"{TITLES[one['metric']]} {one['name']}",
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


def promote(
    model: Annotated[str, typer.Argument(help="NAME (its challenger), NAME@ALIAS or NAME/VERSION.")],
    reason: Reason = None,
    override: Annotated[bool, typer.Option("--override", help="Promote even without a pass. Needs --reason.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Give the verdict, and change nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Run the gate, and make the model the champion if it passes."""
    if override and not (reason or "").strip():
        raise UsageError("An override needs a reason. Give it with --reason.")

    from threatscope.registry.promotion import promote
    from threatscope.registry.store import Store
    from threatscope.registry.versions import CHALLENGER, resolve
    from threatscope.release.gate import verdict

    project, params = open_project()
    store = Store(project, params.tracking)
    with store.speaking():
        candidate = resolve(store, model, CHALLENGER)
        done = promote(store, candidate, params.model(candidate.name), reason, override, dry_run)
    result = verdict(done.checks) if done.checks else None
    promoted = done.entry is not None and done.entry.action != "refused"
    if as_json:
        champion = candidate.number if promoted else done.champion
        print_json(
            {
                "model": candidate.name,
                "version": candidate.number,
                "verdict": result,
                "promoted": promoted,
                "champion": champion,
                "checks": done.checks,
            }
        )
    elif result is None:
        print(f"{candidate} is the champion already.")
    else:
        outcome = "is now the champion" + ", by override" * (result != "pass") if promoted else "was not promoted"
        print(f"Verdict: {result}{', on synthetic images' * done.synthetic}. {candidate} {outcome}.\n")
        ordered = sorted(
            done.checks, key=lambda check: ("fail", "inconclusive", "pass", "unjudged").index(check.result)
        )
        print_table(["Result", "Check", "Why"], [[check.result, check.name, check.reason] for check in ordered])
    raise typer.Exit(0 if promoted or result in (None, "pass") else 1)


def rollback(name: str, reason: Reason = None, as_json: Json = False) -> None:
    """Put the champion before this one back into service, with its thresholds."""
    from threatscope.registry.promotion import rollback
    from threatscope.registry.store import Store
    from threatscope.registry.versions import registered

    project, params = open_project()
    store = Store(project, params.tracking)
    with store.speaking():
        registered(store, name)
        entry = rollback(store, name, reason)
    if as_json:
        print_json(entry.model_dump())
    else:
        print(f"{name}/{entry.version} is the champion again, in place of {name}/{entry.previous}.")


def history(
    name: str,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="DATE",
            help="Show what was in service then: 2027-03-01, or 2027-03-01T14:30+01:00. UTC unless it says.",
        ),
    ] = None,
    reason: Annotated[str | None, typer.Option(help="Show only the entries whose reason has these words.")] = None,
    as_json: Json = False,
) -> None:
    """Show the record: who promoted what, when and why."""
    span = _span(at) if at else None

    from threatscope.registry.journal import Journal, in_service
    from threatscope.registry.promotion import doubted_by, in_force
    from threatscope.registry.store import Store
    from threatscope.registry.versions import registered

    project, params = open_project()
    store = Store(project, params.tracking)
    with store.speaking():
        registered(store, name)
        entries = Journal(store, name).entries()
    doubt = doubted_by(entries, span[1]) if span else None
    entries = in_force(entries, *span) if span else entries
    champion = in_service(entries)
    entries = [entry for entry in entries if (reason or "").casefold() in (entry.reason or "").casefold()]
    if as_json:
        print_json(
            {
                "model": name,
                "champion": champion,
                "certain": not doubt,
                "entries": [entry.model_dump() for entry in entries],
            }
        )
        return
    print(f"In service {f'at the end of {at}' if at else 'now'}: {f'{name}/{champion}' if champion else 'nothing'}\n")
    if doubt:
        print(
            f"This is uncertain: the alias was moved by hand, to {doubt.version}, some time before {doubt.when[:19]}.\n"
        )
    print_table(
        ["When (UTC)", "Action", "Version", "Verdict", "Who", "Bundle", "Data", "Commit", "Reason"],
        [
            [
                one.when[:19].replace("T", " "),
                one.action,
                one.version,
                one.verdict,
                one.who,
                *(own and own[:8] for own in (one.bundle_sha256, one.data_sha256, one.commit)),
                one.reason,
            ]
            for one in entries
        ],
    )


def restore(
    model: Annotated[str, typer.Argument(help="NAME/VERSION, NAME@ALIAS or NAME (its champion).")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Make a project with the very data, settings and bundle behind a version."""
    from threatscope.registry.restore import restore
    from threatscope.registry.store import Store
    from threatscope.registry.versions import resolve

    project, params = open_project()
    store = Store(project, params.tracking)
    with store.speaking():
        restore(store, version := resolve(store, model), folder)
    print(f"Restored {version} in {folder}: data/, params.yaml, models/{version.name} and reports/{version.name}.")


def _span(text: str) -> tuple[datetime, datetime]:
    """A date is its whole day, and a time is its whole second."""
    try:
        start = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(f"{text!r} is not a date such as 2027-03-01 or 2027-03-01T14:30.") from None
    start = start.replace(tzinfo=start.tzinfo or UTC)
    if len(text) <= len("2027-03-01"):
        return start, datetime.combine(start, time.max, start.tzinfo)
    return start, start.replace(microsecond=start.microsecond or 999_999)
