"""Commands that put models into service, take them out, and answer for it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from threatscope.cli.common import Json, current_project, open_project, print_json, print_lines, print_result
from threatscope.core.errors import UsageError

if TYPE_CHECKING:
    from threatscope.release.audit_log.record import Record
    from threatscope.release.registry.names import Version

Reason = Annotated[str | None, typer.Option(help="Why you do this. It is kept in the model's record.")]
Named = Annotated[str, typer.Argument(help="NAME/VERSION, NAME@ALIAS or NAME (its champion).")]


def promote(
    model: Annotated[
        str,
        typer.Argument(
            help="NAME/VERSION, NAME@ALIAS, or NAME (the version requested in MLflow, or else its challenger)."
        ),
    ],
    reason: Reason = None,
    override: Annotated[bool, typer.Option("--override", help="Promote even without a pass. Needs --reason.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only give the verdict, even for the champion. Record nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run the gate, and make the model the champion if it passes."""
    result = current_project().promote(model, reason=reason, override=override, dry_run=dry_run)
    print_result(result, as_json)
    raise typer.Exit(0 if result.promoted or result.verdict in (None, "pass") else 1)


def rollback(name: str, reason: Reason = None, as_json: Json = False) -> None:
    """Put the previous champion back into service, with its thresholds. Skips any that the gate never judged."""
    from threatscope.api.releases import HOW_TO_SHARE

    entry = current_project().rollback(name, reason=reason)
    if as_json:
        print_json(entry.model_dump())
    else:
        print(f"{name}/{entry.version} is the champion again, in place of {name}/{entry.previous}. {HOW_TO_SHARE}")


def history(
    name: str,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="DATE",
            help="Show what was in service then: 2027-03-01, or 2027-03-01T14:30+01:00. UTC by default.",
        ),
    ] = None,
    reason: Annotated[str | None, typer.Option(help="Show only the entries whose reason has these words.")] = None,
    as_json: Json = False,
) -> None:
    """Show the record: who promoted what, when and why."""
    print_result(current_project().history(name, at=at, reason=reason), as_json)


def sync(
    name: Annotated[str | None, typer.Argument(help="A model. By default, all of them.")] = None,
    keep: Annotated[
        Literal["store", "releases", "machine"] | None,
        typer.Option(help="If the copies of one model's record disagree, the copy to keep. Needs --reason."),
    ] = None,
    reason: Reason = None,
) -> None:
    """Bring the record up to date in releases/ and in MLflow, with the champions' files."""
    if keep and not (name and (reason or "").strip()):
        raise UsageError("--keep needs a model's name, and a reason. Give that with --reason.")

    from threatscope.api.releases import HOW_TO_SHARE
    from threatscope.pipeline.promotion.publishing import publish
    from threatscope.release.audit_log.status import models_with_records, notices
    from threatscope.release.promotion import merge_copies
    from threatscope.runtime.record.history import champion
    from threatscope.runtime.record.reasons import reason_for_the_record

    reason = reason_for_the_record(reason)
    for model in [name] if name else models_with_records(*open_project()):
        record = _open_record(model)
        if keep and (merged := merge_copies(record, keep, reason)):
            print(f"Entries of the other copies that are set aside in entry {merged.number}: {len(merged.set_aside)}.")
        entries = record.sync()
        if name:
            record.versions.refuse_unknown(entries)
        publish(record)
        current = champion(entries)
        in_service = f"{model}/{current.version}" if current else "nothing"
        print_lines([f"{model}: entries: {len(entries)}; in service: {in_service}.", *notices(record)])
    print(f"The record is up to date. {HOW_TO_SHARE}")


def audit(
    model: Annotated[str | None, typer.Argument(help="NAME/VERSION, NAME@ALIAS or NAME (its champion).")] = None,
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="A new or empty folder.")] = None,
    verify: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Check such a folder instead. This needs no project.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the evidence for one release into a folder, with a page that anyone can read; or check such a folder."""
    from threatscope.release.audit import PAGE, verify_audit, write_audit

    if verify is not None and model is None:
        result = verify_audit(verify)
        heading = f"{verify} does not verify." if result.problems else f"{verify} is whole."
    elif verify is None and model is not None and folder is not None:
        record, version = _find_version(model)
        files = record.versions.files(version)
        result = write_audit(folder, str(version), files, record.entries(with_store=False))
        heading = f"Wrote the audit of {version}. Open {folder / PAGE}"
    else:
        raise UsageError("Give a version and a new folder, or --verify and an audit's folder.")
    if as_json:
        print_json({"verified": not result.problems, **result._asdict()})
    else:
        digest = f"Its digest is {result.digest}. Whoever gets the folder should get that by another way."
        print_lines([heading, *(result.problems or [*result.notes, digest])])
    raise typer.Exit(1 if result.problems else 0)


def restore(
    model: Named, folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")]
) -> None:
    """Make a project with the very data, settings and bundle behind a version."""
    from threatscope.pipeline.project.restore import restore

    record, version = _find_version(model)
    restore(record, version, folder)
    print(
        f"Restored {version} in {folder}: data/, params.yaml, models/{version.name} and reports/{version.name}. "
        "verdict.html has the gate's verdict, with the criteria that it used."
    )


def _open_record(name: str) -> "Record":
    from threatscope.release.audit_log.record import Record

    project, params = open_project()
    return Record(project, params.tracking, name)


def _find_version(model: str) -> tuple["Record", "Version"]:
    from threatscope.release.registry.names import Reference

    reference = Reference.parse(model)
    record = _open_record(reference.name)
    return record, record.resolve(reference)
