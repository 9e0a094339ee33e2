"""A copy of a model's record as files, with the bundles of its champions."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically
from threatscope.release.audit_log.entries import DamagedRecord, Entry, check_chain, common_length
from threatscope.release.version_files import BUNDLE, PROVENANCE, copy_version
from threatscope.runtime.bundle import Bundle


@dataclass(frozen=True)
class RecordFolder:
    """Holds `000001.json` and so on, one file an entry, so that git merges two copies that agree without a conflict."""

    path: Path
    model: str

    def read(self) -> list[Entry]:
        """Raises DamagedRecord if an entry is edited, or missing before the last."""
        files = self._entry_files()
        entries = []
        for number in range(1, int(files[-1].stem) + 1 if files else 1):
            path = self._entry_file(number)
            if not path.is_file():
                raise DamagedRecord(f"{path} is missing, though the record goes on to {files[-1].name}.")
            entries.append(Entry.decode(path.read_bytes(), path))
        check_chain(entries, self.model, self.path)
        return entries

    def write(self, entries: Sequence[Entry]) -> None:
        """Make the folder hold exactly `entries`. A kill at any point leaves a whole, shorter chain."""
        try:
            unchanged = common_length(self.read(), entries)
        except DamagedRecord:
            unchanged = 0
        for path in reversed(self._entry_files()):
            if int(path.stem) > unchanged:
                path.unlink()
        for entry in entries[unchanged:]:
            write_atomically(self._entry_file(entry.number), entry.encoded())

    def version(self, sha256: str) -> Path:
        """Where the files of the version with this bundle belong."""
        return self.path / "versions" / sha256[:12]

    def bundle(self, sha256: str) -> Bundle | None:
        """The bundle with this hash, or None if the folder lacks it or its files are damaged."""
        try:
            bundle = Bundle.load(self.version(sha256) / BUNDLE)
        except ThreatscopeError:
            return None
        return bundle if bundle.sha256 == sha256 and (self.version(sha256) / PROVENANCE).is_dir() else None

    def keep(self, sha256: str, files: Path) -> None:
        """Copy a version's files in, in place of any that are there."""
        target = self.version(sha256)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch) / "draft"
            copy_version(files, draft)
            if target.exists():
                target.rename(Path(scratch) / "replaced")
            draft.rename(target)

    def _entry_file(self, number: int) -> Path:
        return self.path / f"{number:06}.json"

    def _entry_files(self) -> list[Path]:
        return sorted(self.path.glob(f"{'[0-9]' * 6}.json"))
