"""A shipment is the one file that takes a champion to a lane: a zip with its bundle and the model's whole record.

Nothing in the zip is compressed. Weights hardly shrink, the same release always gives the same bytes, and a small
file cannot unpack into a large one.
"""

import io
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import orjson

from threatscope.core.errors import ThreatscopeError, refuse_newer
from threatscope.core.settings import Name, Section
from threatscope.runtime.bundle import MANIFEST as BUNDLE_MANIFEST
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.lane.release import Gate, Release
from threatscope.runtime.lane.state import BUNDLE
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry, check_chain, entry_file_name

FORMAT = 1
MANIFEST = "shipment.json"
RECORD = "record"

MAX_BYTES = 2**31
MAX_FILES = 20_000
MAX_JSON_BYTES = 2**25  # Of each JSON file, because parsing one takes many times its size in memory.
COPY_AGAIN = "Copy the file again, or make a new one with `threatscope ship`."

_MEMBER_NAME = re.compile(rf"{re.escape(MANIFEST)}|{RECORD}/\d{{6}}\.json|{BUNDLE}/\w{{1,100}}\.\w{{1,20}}", re.ASCII)


class ShipmentManifest(Section):
    """The content of shipment.json. It names the record's last entry, so that a record which was cut short shows."""

    format: int = FORMAT
    model: Name
    last_entry_sha256: str


@dataclass(frozen=True)
class Contents:
    """What a shipment holds: a model's whole record, oldest entry first, and the bundle of that record's champion."""

    entries: list[Entry]
    bundle: Bundle
    release: Release

    @classmethod
    def match(cls, entries: list[Entry], bundle: Bundle) -> Self:
        """Join a record and a bundle. Raises ThreatscopeError unless the record puts that very bundle into service."""
        champion = history.champion(entries)
        if champion is None or champion.version is None:
            raise ThreatscopeError("The record has no champion.")
        if champion.bundle_sha256 != bundle.sha256:
            raise ThreatscopeError(
                f"The bundle is not that of {champion.model}/{champion.version}, "
                f"which entry {champion.number} of the record puts into service."
            )
        release = Release(
            model=champion.model,
            version=champion.version,
            bundle_sha256=bundle.sha256,
            entry_sha256=champion.sha256,
            gate=_how_the_champion_met_the_gate(entries),
            synthetic=bundle.manifest.synthetic,
        )
        return cls(entries, bundle, release)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read an unpacked shipment, and check every hash in it."""
        contents = cls.match(read_record(folder), Bundle.load(folder / BUNDLE))
        for path in sorted((folder / BUNDLE).iterdir()):
            if path.name != BUNDLE_MANIFEST and path.name not in contents.bundle.files:
                raise ThreatscopeError(f"{path} is not one of the bundle's files.")
        return contents

    def pack(self) -> bytes:
        """Return the shipment's file. Raises ThreatscopeError if it is past the limits of a lane."""
        manifest = ShipmentManifest(model=self.release.model, last_entry_sha256=self.entries[-1].sha256)
        bundle_files = {BUNDLE_MANIFEST: self.bundle.saved_manifest, **self.bundle.files}
        members = {MANIFEST: orjson.dumps(manifest.model_dump(), option=orjson.OPT_INDENT_2)}
        members |= {f"{RECORD}/{entry_file_name(entry.number)}": entry.encode() for entry in self.entries}
        members |= {f"{BUNDLE}/{name}": bundle_files[name] for name in sorted(bundle_files)}
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content)  # A ZipInfo of our own has a fixed date.
            _check_members(archive.infolist())
        refuse_oversized(packed.tell(), f"The shipment of {self.release.name}")
        return packed.getvalue()


def _how_the_champion_met_the_gate(entries: Sequence[Entry]) -> Gate:
    """After a rollback, what counts is the entry that first put the champion into service."""
    if history.is_ungated(entries):
        return "ungated"
    return "overridden" if history.succession(entries)[-1].action == "override" else "passed"


def read_record(folder: Path) -> list[Entry]:
    """Return the record in an unpacked shipment. Raises ThreatscopeError unless it is the whole chain."""
    manifest = _parse_manifest((folder / MANIFEST).read_bytes(), folder / MANIFEST)
    entries = [Entry.decode(path.read_bytes(), path) for path in sorted((folder / RECORD).glob("*.json"))]
    check_chain(entries, manifest.model, folder / RECORD)
    if not entries or entries[-1].sha256 != manifest.last_entry_sha256:
        raise ThreatscopeError(f"{folder / RECORD} does not end with the entry that {MANIFEST} names.")
    return entries


def is_shipment(path: Path) -> bool:
    """Return whether the file is a zip with a shipment's manifest. Nothing else about it is checked."""
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False


def refuse_oversized(size_bytes: int, source: object) -> None:
    """Raise ThreatscopeError if a shipment of this size is too large."""
    if size_bytes > MAX_BYTES:
        raise ThreatscopeError(f"{source} has {size_bytes:,} bytes, but a shipment has at most {MAX_BYTES:,}.")


def unpack(file: BinaryIO, path: Path, folder: Path) -> Contents:
    """Unpack the open `file`, which errors call `path`, into a new `folder`. Return what it holds, checked."""
    with _naming_the_file(path, folder), zipfile.ZipFile(file) as archive:
        if MANIFEST not in archive.namelist():
            raise ThreatscopeError(f"It has no {MANIFEST}, so `threatscope ship` did not write it.")
        # The format comes first, because a newer one may hold other files.
        _check_members([archive.getinfo(MANIFEST)])
        _parse_manifest(archive.read(MANIFEST), MANIFEST)
        _check_members(archive.infolist())
        for member in archive.infolist():
            target = folder / member.filename
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as packed, target.open("xb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
        return Contents.read(folder)


@contextmanager
def _naming_the_file(path: Path, folder: Path) -> Iterator[None]:
    """Word errors by the shipment's own path, because the `folder` that it is unpacked in will be gone."""
    try:
        yield
    except ThreatscopeError as error:
        problem = str(error).replace(f"{folder}/", "")
        raise ThreatscopeError(f"{path} cannot be installed. {problem}") from None
    # zipfile raises all of these for one kind of damage or another.
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, OverflowError) as error:
        raise ThreatscopeError(f"{path} is cut short, damaged or no shipment ({error}). {COPY_AGAIN}") from None


def _parse_manifest(content: bytes, source: object) -> ShipmentManifest:
    try:
        fields = orjson.loads(content)
    except orjson.JSONDecodeError:
        raise ThreatscopeError(f"{source} is damaged.") from None
    refuse_newer(source, isinstance(fields, dict) and fields.get("format"), FORMAT)
    return ShipmentManifest.parse(fields, source)


def _check_members(members: Sequence[zipfile.ZipInfo]) -> None:
    """Raise ThreatscopeError unless these are files that a shipment may hold, each once and within the limits."""
    if len(members) > MAX_FILES:
        raise ThreatscopeError(f"It holds {len(members):,} files, but a shipment has at most {MAX_FILES:,}.")
    refuse_oversized(sum(member.file_size for member in members), "Its content")
    names = set()
    for member in members:
        name = member.filename
        if not _MEMBER_NAME.fullmatch(name):
            raise ThreatscopeError(f"It holds {name[:200]!r}, which does not belong in a shipment.")
        if name in names:
            raise ThreatscopeError(f"It holds {name} twice.")
        if member.header_offset < 0:
            raise ThreatscopeError(f"{name} is not where the file's index says. {COPY_AGAIN}")
        if member.compress_type != zipfile.ZIP_STORED:
            raise ThreatscopeError(f"{name} is compressed. Install the file as `threatscope ship` wrote it.")
        if name.endswith(".json") and member.file_size > MAX_JSON_BYTES:
            raise ThreatscopeError(f"{name} has {member.file_size:,} bytes, but may have at most {MAX_JSON_BYTES:,}.")
        names.add(name)
