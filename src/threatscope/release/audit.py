"""Writes an audit, which is one folder with the evidence for a release, and verifies it from that folder alone.

The record's entries are a chain of hashes, and they hold the hashes of the bundle and of its provenance. The page is
made from those files alone. SHA256SUMS lists every file, and its own hash is the folder's digest.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Annotated, NamedTuple

import orjson
from pydantic import Field

from threatscope.core.draft_folder import move_into_place, scratch_beside
from threatscope.core.errors import ThreatscopeError, UsageError, refuse_newer
from threatscope.core.files import read_json, require_empty_folder, write_atomically, write_json
from threatscope.core.settings import Section
from threatscope.release.audit_log.folder_copy import RecordFolder
from threatscope.release.audit_page import audit_page
from threatscope.release.version_files import BUNDLE, PROVENANCE, copy_version, file_hashes
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.record.entries import Entry

FORMAT = 1
# What an audit's folder holds, besides the version's BUNDLE and PROVENANCE.
PAGE = "index.html"
MANIFEST = "audit.json"
CHECKSUMS = "SHA256SUMS"
RECORD = "record"
_BROWSING_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")  # Left behind by looking at a folder.


class AuditManifest(Section):
    """The content of audit.json: which version and which record the folder is about, and when it was made."""

    format: int = FORMAT
    version: Annotated[str, Field(pattern=r"^[^/]+/\d+$")]  # NAME/VERSION
    bundle_sha256: str
    last_entry_sha256: str | None
    made: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d \d\d:\d\d UTC$")]
    renderer: str  # What made the page. Anyone could have written this, so it excuses no check.


class Verification(NamedTuple):
    """The result of checking an audit's folder."""

    problems: list[str]  # The folder is whole if there are none.
    notes: list[str]  # What could not be checked.
    digest: str | None  # The SHA-256 of SHA256SUMS, which stands for the whole folder.


def write_audit(folder: Path, version: str, files: Path, entries: Sequence[Entry]) -> Verification:
    """Write the audit of `version` (NAME/VERSION) into a new or empty folder, and return its verification.

    `files` holds the version's bundle and provenance, and `entries` is the model's whole record. If they do not fit
    together, ThreatscopeError is raised, and nothing is written.
    """
    require_empty_folder(folder)
    folder = folder.resolve()
    with scratch_beside(folder) as scratch:
        draft = scratch / "audit"
        copy_version(files, draft)
        _record_folder(draft, version).write(entries)
        manifest = AuditManifest(
            version=version,
            bundle_sha256=Bundle.load(draft / BUNDLE).sha256,
            last_entry_sha256=entries[-1].sha256 if entries else None,
            made=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
            renderer=_renderer(),
        )
        write_json(draft / MANIFEST, manifest.model_dump())
        write_atomically(draft / PAGE, audit_page(version, draft, entries, manifest.made).encode())
        checksums = "".join(f"{sha256}  {name}\n" for name, sha256 in file_hashes(draft).items())
        write_atomically(draft / CHECKSUMS, checksums.encode())
        verification = verify_audit(draft)
        if verification.problems:
            raise ThreatscopeError(f"The files of {version} do not fit its record. {verification.problems[0]}")
        move_into_place(draft, folder)
    return verification


def verify_audit(folder: Path) -> Verification:
    """Check every file against SHA256SUMS; and then, as that list could be made again, against the record."""
    if not any((folder / name).is_file() for name in (CHECKSUMS, MANIFEST, PAGE)):
        raise UsageError(f"{folder} has no {CHECKSUMS}, so it is not an audit's folder.")
    hashes = {name: sha256 for name, sha256 in file_hashes(folder).items() if Path(name).name not in _BROWSING_FILES}
    digest = hashes.pop(CHECKSUMS, None)
    if digest is None:
        return Verification([f"{CHECKSUMS} is missing."], [], None)
    if problems := _checksum_problems(folder, hashes):
        return Verification(problems, [], digest)
    try:
        manifest = _read_manifest(folder)
        entries = _record_folder(folder, manifest.version).read()
        _check_record_and_bundle(folder, manifest, entries)
        notes = _check_provenance(folder, manifest, entries)
        _check_page(folder, manifest, entries)
    except (ThreatscopeError, OSError, orjson.JSONDecodeError) as error:
        return Verification([str(error)], [], digest)
    return Verification([], notes, digest)


def _checksum_problems(folder: Path, hashes: Mapping[str, str]) -> list[str]:
    """Return a sentence for each way in which the files' `hashes` differ from those that SHA256SUMS lists."""
    problems = []
    listed = {}
    lines = (folder / CHECKSUMS).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    for number, line in enumerate(lines, 1):
        if match := re.fullmatch(r"(?P<sha256>[0-9a-f]{64})  (?P<name>.+)", line):
            listed[match["name"]] = match["sha256"]
        else:
            problems.append(f"{CHECKSUMS}, line {number}, cannot be read.")
    for name in sorted(listed.keys() | hashes.keys()):
        if name not in hashes:
            problems.append(f"{name} is missing.")
        elif name not in listed:
            problems.append(f"{name} has been added.")
        elif hashes[name] != listed[name]:
            problems.append(f"{name} has been changed.")
    return problems


def _read_manifest(folder: Path) -> AuditManifest:
    path = folder / MANIFEST
    fields = read_json(path)
    if isinstance(fields, dict):
        refuse_newer(path, fields.get("format"), FORMAT)
    return AuditManifest.parse(fields, path)


def _check_record_and_bundle(folder: Path, manifest: AuditManifest, entries: Sequence[Entry]) -> None:
    last_entry_sha256 = entries[-1].sha256 if entries else None
    if last_entry_sha256 != manifest.last_entry_sha256:
        raise ThreatscopeError(f"{RECORD}/ does not end with the entry that {MANIFEST} names.")
    if Bundle.load(folder / BUNDLE).sha256 != manifest.bundle_sha256:
        raise ThreatscopeError(f"{BUNDLE}/ is not the bundle that {MANIFEST} names.")


def _check_provenance(folder: Path, manifest: AuditManifest, entries: Sequence[Entry]) -> list[str]:
    """Check the provenance against the last entry that has its hashes. If none has, return a note that says so."""
    with_hashes = [entry for entry in entries if entry.bundle_sha256 == manifest.bundle_sha256 and entry.provenance]
    if not with_hashes:
        return [f"No entry holds the hashes of {PROVENANCE}/, so only the digest vouches for it."]
    entry = with_hashes[-1]
    hashes = file_hashes(folder / PROVENANCE)
    for name, sha256 in entry.provenance.items():
        if hashes.get(name) != sha256:
            raise ThreatscopeError(f"{PROVENANCE}/{name} is not the file that entry {entry.number} names.")
    return []


def _check_page(folder: Path, manifest: AuditManifest, entries: Sequence[Entry]) -> None:
    """Make the page again from the other files, and raise ThreatscopeError if it differs."""
    if (folder / PAGE).read_bytes() == audit_page(manifest.version, folder, entries, manifest.made).encode():
        return
    if manifest.renderer == _renderer():
        raise ThreatscopeError(f"{PAGE} does not say what the other files say.")
    raise ThreatscopeError(
        f"{PAGE} is not the page that {_renderer()} makes from the other files, in which no fault was found. "
        f"Either it has been altered, or it is worded as by {manifest.renderer!r}, which {MANIFEST} names as its "
        "maker. Do not rely on the page until that version verifies it."
    )


def _record_folder(audit_folder: Path, version: str) -> RecordFolder:
    return RecordFolder(audit_folder / RECORD, model=version.partition("/")[0])


def _renderer() -> str:
    return f"threatscope {metadata.version('threatscope')}"
