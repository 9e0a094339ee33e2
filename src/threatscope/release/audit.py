"""One folder with the evidence for a release, and its check, which needs nothing but the folder.

The record's entries are a chain of hashes, and they hold the hashes of the bundle and of its provenance. The page is
made from those files alone. SHA256SUMS lists every file, and its own hash is the folder's digest.
"""

import re
from collections.abc import Sequence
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
from threatscope.release.audit_log.entries import Entry
from threatscope.release.audit_log.folder_copy import RecordFolder
from threatscope.release.audit_page import audit_page
from threatscope.release.version_files import BUNDLE, PROVENANCE, copy_version, file_hashes
from threatscope.runtime.bundle import Bundle

FORMAT = 1
PAGE, ABOUT, SUMS, RECORD = "index.html", "audit.json", "SHA256SUMS", "record"
_BROWSING_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")  # Left behind by looking at a folder.


class About(Section):
    format: int = FORMAT
    version: Annotated[str, Field(pattern=r"^[^/]+/\d+$")]  # NAME/VERSION
    bundle_sha256: str
    last_entry_sha256: str | None
    made: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d \d\d:\d\d UTC$")]
    renderer: str  # What made the page. Anyone could have written this, so it excuses no check.


class Verification(NamedTuple):
    problems: list[str]  # The folder is whole if there are none.
    notes: list[str]  # What could not be checked.
    digest: str | None


def write_audit(folder: Path, version: str, files: Path, entries: Sequence[Entry]) -> Verification:
    """`version` is NAME/VERSION, `files` holds its bundle and provenance, and `entries` is the model's whole record."""
    require_empty_folder(folder)
    folder = folder.resolve()
    with scratch_beside(folder) as scratch:
        draft = scratch / "audit"
        copy_version(files, draft)
        RecordFolder(draft / RECORD, version.partition("/")[0]).write(entries)
        about = About(
            version=version,
            bundle_sha256=Bundle.load(draft / BUNDLE).sha256,
            last_entry_sha256=entries[-1].sha256 if entries else None,
            made=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
            renderer=_renderer(),
        )
        write_json(draft / ABOUT, about.model_dump())
        write_atomically(draft / PAGE, audit_page(version, draft, entries, about.made).encode())
        sums = "".join(f"{digest}  {name}\n" for name, digest in file_hashes(draft).items())
        write_atomically(draft / SUMS, sums.encode())
        result = verify_audit(draft)
        if result.problems:
            raise ThreatscopeError(f"The files of {version} do not fit its record. {result.problems[0]}")
        move_into_place(draft, folder)
    return result


def verify_audit(folder: Path) -> Verification:
    """Check every file against SHA256SUMS; and then, as that list could be made again, against the record."""
    if not any((folder / name).is_file() for name in (SUMS, ABOUT, PAGE)):
        raise UsageError(f"{folder} has no {SUMS}, so it is not an audit's folder.")
    found = {name: digest for name, digest in file_hashes(folder).items() if Path(name).name not in _BROWSING_FILES}
    if (digest := found.pop(SUMS, None)) is None:
        return Verification([f"{SUMS} is missing."], [], None)
    lines = (folder / SUMS).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    parsed = [re.fullmatch(r"([0-9a-f]{64})  (.+)", line) for line in lines]
    listed = {line[2]: line[1] for line in parsed if line}
    problems = [f"{SUMS}, line {number}, cannot be read." for number, line in enumerate(parsed, 1) if not line]
    for name in sorted(listed.keys() | found.keys()):
        if name not in found:
            problems.append(f"{name} is missing.")
        elif name not in listed:
            problems.append(f"{name} has been added.")
        elif found[name] != listed[name]:
            problems.append(f"{name} has been changed.")
    if problems:
        return Verification(problems, [], digest)
    try:
        return Verification([], _check_evidence(folder), digest)
    except (ThreatscopeError, OSError, orjson.JSONDecodeError) as error:
        return Verification([str(error)], [], digest)


def _check_evidence(folder: Path) -> list[str]:
    """Raise ThreatscopeError if the parts do not fit together. Returns what could not be checked."""
    stored = read_json(folder / ABOUT)
    refuse_newer(folder / ABOUT, isinstance(stored, dict) and stored.get("format"), FORMAT)
    about = About.parse(stored, folder / ABOUT)
    entries = RecordFolder(folder / RECORD, about.version.partition("/")[0]).read()
    if (entries[-1].sha256 if entries else None) != about.last_entry_sha256:
        raise ThreatscopeError(f"{RECORD}/ does not end with the entry that {ABOUT} names.")
    if Bundle.load(folder / BUNDLE).sha256 != about.bundle_sha256:
        raise ThreatscopeError(f"{BUNDLE}/ is not the bundle that {ABOUT} names.")

    notes = []
    vouching = [entry for entry in entries if entry.bundle_sha256 == about.bundle_sha256 and entry.provenance]
    if not vouching:
        notes.append(f"No entry holds the hashes of {PROVENANCE}/, so only the digest vouches for it.")
    else:
        verdict = vouching[-1]
        present = file_hashes(folder / PROVENANCE)
        if changed := [name for name, digest in verdict.provenance.items() if present.get(name) != digest]:
            raise ThreatscopeError(f"{PROVENANCE}/{changed[0]} is not the file that entry {verdict.number} names.")
    if (folder / PAGE).read_bytes() == audit_page(about.version, folder, entries, about.made).encode():
        return notes
    if about.renderer == _renderer():
        raise ThreatscopeError(f"{PAGE} does not say what the other files say.")
    raise ThreatscopeError(
        f"{PAGE} is not the page that {_renderer()} makes from the other files, in which no fault was found. "
        f"Either it has been altered, or it is worded as by {about.renderer!r}, which {ABOUT} names as its maker. "
        "Do not rely on the page until that version verifies it."
    )


def _renderer() -> str:
    return f"threatscope {metadata.version('threatscope')}"
