"""Commands that put models into service, take them out, and answer for it."""

from datetime import UTC, datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from threatscope.cli.common import Json, open_project, print_json, print_lines, print_table
from threatscope.cli.gate import print_checks
from threatscope.core.errors import UsageError

if TYPE_CHECKING:
    from threatscope.pipeline.promotion.promote import Promotion
    from threatscope.release.audit_log.entries import Entry
    from threatscope.release.audit_log.record import Record
    from threatscope.release.registry.names import Version

MOST_REASON_CHARACTERS = 2000
TO_SHARE = "To share it, commit releases/ and run `dvc push`."


def _checked_reason(reason: str | None) -> str | None:
    if reason and len(reason) > MOST_REASON_CHARACTERS:
        raise UsageError(f"The reason is too long for the record. Shorten it to {MOST_REASON_CHARACTERS:,} characters.")
    return reason and reason.encode(errors="replace").decode()  # A terminal may send bytes that are not UTF-8.


Reason = Annotated[str | None, typer.Option(help="Why, for the record.", callback=_checked_reason)]
Named = Annotated[str, typer.Argument(help="NAME/VERSION, NAME@ALIAS or NAME (its champion).")]


def promote(
    model: Annotated[
        str,
        typer.Argument(help="NAME@ALIAS, NAME/VERSION, or NAME: what was asked for in MLflow, or else the challenger."),
    ],
    reason: Reason = None,
    override: Annotated[bool, typer.Option("--override", help="Promote even without a pass. Needs --reason.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Judge even the champion; enter nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Run the gate, and make the model the champion if it passes."""
    if override and not (reason or "").strip():
        raise UsageError("An override needs a reason. Give it with --reason.")

    from threatscope.pipeline.promotion.promote import promote
    from threatscope.pipeline.stages.register import register_in_new_store
    from threatscope.release.audit_log.history import champion
    from threatscope.release.audit_log.record import Record
    from threatscope.release.registry.names import Reference

    project, params = open_project()
    reference = Reference.parse(model)
    settings, record = params.model(reference.name), Record(project, params.tracking, reference.name)
    register_in_new_store(record, params)
    done = promote(record, reference, settings, reason, override, dry_run)
    verdict = done.judgement.verdict if done.judgement else None
    if as_json:
        in_service = champion(done.entries)
        print_json(
            {
                "checks": [],
                **(done.judgement.model_dump(mode="json") if done.judgement else {}),
                "model": done.candidate.name,
                "version": done.candidate.number,
                "verdict": verdict,
                "promoted": done.is_promoted,
                "champion": in_service.version if in_service else None,
                "report": done.report and str(done.report),
            }
        )
    else:
        _print_promotion(done)
    raise typer.Exit(0 if done.is_promoted or verdict in (None, "pass") else 1)


def _print_promotion(done: "Promotion") -> None:
    from threatscope.release.audit_log.history import service_state

    if (judgement := done.judgement) is None:
        print(f"{done.candidate} is the champion already.")
        return
    if done.is_promoted:
        outcome = "is now the champion" if judgement.verdict == "pass" else "is now the champion, by override"
    elif service_state(done.entries, done.candidate.sha256) == "champion":
        outcome = "is the champion already, and a dry run does not change that"
    elif service_state(done.entries, done.candidate.sha256) == "champion, ungated":
        outcome = "was not promoted, and stays in service, ungated, until it is replaced or rolled back"
    else:
        outcome = "was not promoted"
    images = ", on synthetic images" if judgement.test_set["synthetic"] else ""
    print(f"Verdict: {judgement.verdict}{images}. {done.candidate} {outcome}.\n")
    print_checks(judgement)
    lines = []
    if done.report:
        lines.append(f"The report is {done.report}")
    if done.entry:
        lines += _git_notes(done.entry)
        lines.append(f"This is entry {done.entry.number} of the record. {TO_SHARE}")
    print_lines(lines)


def _git_notes(entry: "Entry") -> list[str]:
    notes = []
    if entry.project and entry.project["dirty"]:
        notes.append("The project has uncommitted changes, and the entry says so.")
    if entry.commit_matches is False:
        notes.append(f"It was trained at commit {str(entry.commit)[:8]}, which does not hold its settings and data.")
    return notes


def rollback(name: str, reason: Reason = None, as_json: Json = False) -> None:
    """Put the last champion before this one that met the gate back into service, with its thresholds."""
    from threatscope.pipeline.promotion.promote import rollback

    entry = rollback(_record(name), reason)
    if as_json:
        print_json(entry.model_dump())
    else:
        print(f"{name}/{entry.version} is the champion again, in place of {name}/{entry.previous}. {TO_SHARE}")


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

    from threatscope.release.audit_log import history
    from threatscope.release.audit_log.status import notices

    record = _record(name)
    whole = record.refresh()
    record.versions.refuse_unknown(whole)
    entries = history.in_service_between(whole, *span) if span else whole
    doubts = history.uncertainties(whole, *span) if span else []
    champion = history.champion(entries)
    is_ungated = champion is not None and history.is_ungated(whole[: champion.number])
    entries = [entry for entry in entries if (reason or "").casefold() in (entry.reason or "").casefold()]
    if as_json:
        print_json(
            {
                "model": name,
                "champion": champion.version if champion else None,
                "bundle_sha256": champion.bundle_sha256 if champion else None,
                "ungated": is_ungated,
                "certain": not doubts,
                "entries": [entry.model_dump() for entry in entries],
            }
        )
        return
    in_service = f"{name}/{champion.version}{', ungated' if is_ungated else ''}" if champion else "nothing"
    when = f"at the end of {at}" if at else "now"
    print_lines([f"In service {when}: {in_service}", *(f"This is uncertain. {doubt}" for doubt in doubts), ""])
    print_table(
        ["When (UTC)", "Action", "Version", "Verdict", "Who", "Bundle", "Data", "Commit", "Flags", "Reason"],
        map(_row, entries),
    )
    print_lines(notices(record))


def _row(entry: "Entry") -> list[Any]:
    flags = {
        "dirty": entry.project is not None and entry.project["dirty"],
        "not-in-commit": entry.commit_matches is False,
        "ungated": entry.action == "moved" and entry.version is not None,
    }
    return [
        entry.when[:19].replace("T", " "),
        entry.action,
        entry.version,
        entry.verdict,
        entry.who,
        *(digest and digest[:8] for digest in (entry.bundle_sha256, entry.data_sha256, entry.commit)),
        ",".join(flag for flag, applies in flags.items() if applies) or None,
        entry.reason,
    ]


def sync(
    name: Annotated[str | None, typer.Argument(help="A model. By default, all of them.")] = None,
    keep: Annotated[
        Literal["store", "releases", "machine"] | None,
        typer.Option(help="If the copies of one model's record disagree, the one that goes on. Needs --reason."),
    ] = None,
    reason: Reason = None,
) -> None:
    """Bring the record up to date in releases/ and in MLflow, with the champions' files."""
    if keep and not (name and (reason or "").strip()):
        raise UsageError("--keep needs a model's name, and a reason. Give that with --reason.")

    from threatscope.pipeline.promotion.publishing import publish
    from threatscope.release.audit_log.history import champion
    from threatscope.release.audit_log.status import models_with_records, notices
    from threatscope.release.promotion import merge_copies

    for model in [name] if name else models_with_records(*open_project()):
        record = _record(model)
        if keep and (merged := merge_copies(record, keep, reason)):
            print(f"Entries of the other copies that are set aside in entry {merged.number}: {len(merged.set_aside)}.")
        entries = record.sync()
        if name:
            record.versions.refuse_unknown(entries)
        publish(record)
        current = champion(entries)
        in_service = f"{model}/{current.version}" if current else "nothing"
        print_lines([f"{model}: entries: {len(entries)}; in service: {in_service}.", *notices(record)])
    print(f"The record is up to date. {TO_SHARE}")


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
        record, version = _resolved(model)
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

    record, version = _resolved(model)
    restore(record, version, folder)
    print(
        f"Restored {version} in {folder}: data/, params.yaml, models/{version.name} and reports/{version.name}. "
        "verdict.html has the gate's verdict, with the criteria that it used."
    )


def _record(name: str) -> "Record":
    from threatscope.release.audit_log.record import Record

    project, params = open_project()
    return Record(project, params.tracking, name)


def _resolved(model: str) -> tuple["Record", "Version"]:
    from threatscope.release.registry.names import Reference

    reference = Reference.parse(model)
    record = _record(reference.name)
    return record, record.resolve(reference)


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
