"""A copy of a model's record as files in a folder, with the bundles and provenance of its champions."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically
from threatscope.release.version_files import BUNDLE, PROVENANCE, copy_version, short_hash
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.record.entries import DamagedRecord, Entry, check_chain, common_length, entry_file_name

_ENTRY_FILES = "[0-9][0-9][0-9][0-9][0-9][0-9].json"


@dataclass(frozen=True)
class RecordFolder:
    """A folder with the entries `000001.json` and so on, and the champions' files under `versions/`.

    Each entry has a file of its own, so that git merges two copies that agree without a conflict.
    """

    path: Path
    model: str

    def read(self) -> list[Entry]:
        """Return the entries, oldest first. Raises DamagedRecord if one is edited, or missing before the last."""
        files = self._entry_files()
        last_number = int(files[-1].stem) if files else 0
        entries = []
        for number in range(1, last_number + 1):
            path = self._entry_file(number)
            if not path.is_file():
                raise DamagedRecord(f"{path} is missing, though the record goes on to {files[-1].name}.")
            entries.append(Entry.decode(path.read_bytes(), path))
        check_chain(entries, self.model, self.path)
        return entries

    def write(self, entries: Sequence[Entry]) -> None:
        """Make the folder hold exactly `entries`. A kill at any point leaves a whole, shorter chain."""
        try:
            unchanged_count = common_length(self.read(), entries)
        except DamagedRecord:
            unchanged_count = 0
        for path in reversed(self._entry_files()):
            if int(path.stem) > unchanged_count:
                path.unlink()
        for entry in entries[unchanged_count:]:
            write_atomically(self._entry_file(entry.number), entry.encode())

    def version_folder(self, sha256: str) -> Path:
        """Return where the files of the version with this bundle belong, whether or not they are there."""
        return self.path / "versions" / short_hash(sha256)

    def load_bundle(self, sha256: str) -> Bundle | None:
        """Return the bundle with this hash, or None if it is missing, damaged or without its provenance."""
        folder = self.version_folder(sha256)
        try:
            bundle = Bundle.load(folder / BUNDLE)
        except ThreatscopeError:
            return None
        is_whole = bundle.sha256 == sha256 and (folder / PROVENANCE).is_dir()
        return bundle if is_whole else None

    def save_version(self, sha256: str, files: Path) -> None:
        """Copy in the bundle and provenance that `files` holds, in place of any that are there."""
        target = self.version_folder(sha256)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch) / "draft"
            copy_version(files, draft)
            if target.exists():
                target.rename(Path(scratch) / "replaced")
            draft.rename(target)

    def _entry_file(self, number: int) -> Path:
        return self.path / entry_file_name(number)

    def _entry_files(self) -> list[Path]:
        return sorted(self.path.glob(_ENTRY_FILES))
