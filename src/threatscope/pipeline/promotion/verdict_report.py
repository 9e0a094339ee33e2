"""Saves a judged candidate's HTML report, with the verdict in it: in `releases/`, and with its run in MLflow."""

from pathlib import Path

from threatscope.core.files import write_atomically
from threatscope.pipeline.promotion.assessment import Assessment
from threatscope.release.audit_log.record import Record
from threatscope.runtime.record.entries import Entry

_GITIGNORE = b"# Reports show pictures, so they stay on this machine.\n*\n"
_HASH_DIGITS = 8  # In a report's name.


def save_verdict_report(record: Record, assessment: Assessment, entry: Entry | None) -> Path | None:
    """Write the report and return its path, or None if the candidate could not be scored.

    Each entry has a file of its own. `entry` is None for a dry run, whose report is not sent to MLflow.
    """
    page = assessment.report(with_pixels=True)
    if page is None:
        return None
    candidate = assessment.candidate
    occasion = f"entry-{entry.number}" if entry else "dry-run"
    name = f"{candidate.name}-{candidate.number}-{str(candidate.sha256)[:_HASH_DIGITS]}-{occasion}.html"
    # Not in the project's reports/, where DVC would take it for a change.
    folder = record.versions.folders["releases"].path / "reports"
    write_atomically(folder / ".gitignore", _GITIGNORE)
    write_atomically(folder / name, page.encode())
    if entry:
        _log_to_mlflow(record, assessment, name, page)
    return folder / name


def _log_to_mlflow(record: Record, assessment: Assessment, name: str, page_with_pixels: str) -> None:
    """Add the report to the artifacts of the candidate's run. Pixels go there only if params.yaml allows it."""
    versions = record.versions
    stored = next((version for version in versions.in_store() if version.sha256 == assessment.candidate.sha256), None)
    if stored is None or not stored.run_id:
        return
    page = page_with_pixels if versions.settings.pixels else assessment.report(with_pixels=False)
    with versions.store.translate_errors():
        versions.store.client.log_text(stored.run_id, page, f"verdicts/{name}")
