"""Finds a model's versions and their files, wherever they are: on this machine, in `releases/`, or in the store.

MLflow is imported only when the store is needed, because that takes several times as long as a short scan.
"""

import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking, database_of, tracking_uri
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.release.audit_log.folder_copy import RecordFolder
from threatscope.release.registry.names import Reference, Version
from threatscope.release.version_files import BUNDLE, PROVENANCE, short_hash
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry

if TYPE_CHECKING:
    from threatscope.release.registry.store import Store


class MissingVersion(ThreatscopeError):
    """No place has a version's files, whole."""


class _LocalCopy(NamedTuple):
    files: Path
    bundle: Bundle


class ModelVersions:
    """The versions of the model `name`. `uri` names a store in place of the one that the environment and `settings` do.

    `project` may be any folder, as on a machine that only serves. Then `folders` is empty, and the store is the only
    place. In a real project, `folders` has the record's two local copies, under `machine` and `releases`.
    """

    def __init__(self, project: ProjectPaths, settings: Tracking, name: str, uri: str | None = None) -> None:
        self.project = project
        self.settings = settings
        self.name = name
        self.uri = uri or tracking_uri(project, settings)
        self.folders: dict[str, RecordFolder] = {}
        is_project = project.params.is_file() and (project.root / ".dvc").is_dir()
        if is_project:
            self.folders["machine"] = RecordFolder(project.machine_releases / name, name)
            self.folders["releases"] = RecordFolder(project.releases / name, name)
        database = database_of(self.uri)
        is_projects_store = is_project and database is not None and database.resolve() == project.database.resolve()
        # Any store but the project's own may have writers that these folders know nothing of.
        self.is_shared = not is_projects_store
        self._downloads: Path | None = None

    @cached_property
    def store(self) -> "Store":
        """The MLflow store. Asking for it imports MLflow."""
        from threatscope.release.registry.store import Store

        return Store(self.project, self.settings, self.uri)

    @property
    def has_store(self) -> bool:
        """Whether there is a store. A fresh clone has none, and does not need one to scan or to read the record."""
        return self.is_shared or self.project.database.exists()

    def in_store(self) -> list[Version]:
        """Return the versions in the store, by number."""
        if not self.has_store:
            return []
        from threatscope.release.registry.mlflow_versions import list_versions

        with self.store.translate_errors():
            return list_versions(self.store, self.name)

    def aliases(self) -> dict[str, int]:
        """Return the version under each of MLflow's aliases. For the champion, ask the record instead."""
        if not self.has_store:
            return {}
        from threatscope.release.registry.mlflow_versions import aliases

        with self.store.translate_errors():
            return aliases(self.store, self.name)

    def refuse_unknown(self, entries: Sequence[Entry]) -> None:
        """Raise UsageError if neither the record's `entries` nor the store know this model."""
        if not entries and not self.in_store():
            raise UsageError(
                f"No model {self.name} is registered. "
                "`threatscope status` lists the models, and `dvc repro` registers them."
            )

    def resolve(self, reference: Reference, entries: Sequence[Entry]) -> Version:
        """Return the version that `reference` means. For the champion, only the record's `entries` count."""
        name = self.name
        champion = history.champion(entries)
        if reference.is_champion and champion:
            return Version.from_entry(champion)
        self.refuse_unknown(entries)
        if reference.is_champion:
            raise UsageError(f"{name} has no champion. Run `threatscope promote {name}`, or use {name}@challenger.")

        recorded = [Version.from_entry(entry) for entry in entries if entry.bundle_sha256]
        stored = self.in_store()
        matches = self._matching(reference, recorded, stored)
        wanted = reference.alias or f"version {reference.number}"
        if not matches:
            latest = max((version.number for version in recorded + stored), default=0)
            raise UsageError(f"{name} has no {wanted}. Its latest version is {name}/{latest}.")
        hashes = sorted({short_hash(version.sha256) for version in matches})
        if len(hashes) > 1:
            raise UsageError(
                f"The record and the store know several bundles as {wanted} of {name}. "
                f"Name one by its hash: {format_list(f'{name}@{start}' for start in hashes)}."
            )
        return matches[-1]

    def bundle(self, version: Version, from_store: bool = False) -> Bundle:
        """Return the version's bundle, checked against its hash. Raises MissingVersion if it cannot be had.

        With `from_store`, local copies are passed over, so the bundle is the one that a machine without a clone gets.
        """
        local_copy = None if from_store else self._find_local_copy(version)
        bundle = local_copy.bundle if local_copy else self._download_and_verify(version, [BUNDLE])
        return replace(bundle, folder=Path(str(version)))  # As messages should name it.

    def files(self, version: Version) -> Path:
        """Return a folder with the version's BUNDLE and PROVENANCE, read-only. It lasts as long as this object."""
        if local_copy := self._find_local_copy(version):
            return local_copy.files
        self._download_and_verify(version, [BUNDLE, PROVENANCE])
        return self._download_folder(version)

    def delete_downloads(self) -> None:
        """Delete what has been downloaded. A server would otherwise gather every champion that it has followed."""
        if self._downloads is not None:
            shutil.rmtree(self._downloads, ignore_errors=True)
            self._downloads = None

    def has_local_copy(self, version: Version) -> bool:
        """Return whether the version's files are in one of `folders`, and whole."""
        return self._find_local_copy(version) is not None

    def save_local_copy(self, version: Version, place: str = "machine") -> None:
        """Put the version's files into one of `folders`, unless they are there and whole."""
        folder = self.folders[place]
        sha256 = str(version.sha256)
        if folder.load_bundle(sha256) is None:
            folder.save_version(sha256, self.files(version))

    def register_missing_champions(self, entries: Sequence[Entry], runs: Mapping[str, str]) -> None:
        """Register the champions that the store lacks and that have a local copy, under their own numbers.

        `runs` gives the id of a bundle's run by the bundle's hash. Other bundles get a run that holds nothing else.
        """
        from threatscope.release.registry.mlflow_versions import create_version
        from threatscope.release.registry.runs import placeholder_run

        hashes_in_store = {version.sha256 for version in self.in_store()}
        missing = [version for version in all_champions(entries) if version.sha256 not in hashes_in_store]
        for version in missing:
            if local_copy := self._find_local_copy(version):
                run_id = runs.get(str(version.sha256)) or placeholder_run(self.store, version)
                # Without this tag it does not compete for `challenger`, which in a new store is the committed model.
                tags = {key: value for key, value in version.tags.items() if key != "validation_sha256"}
                create_version(self.store, replace(version, tags=tags), run_id, local_copy.files)

    def _matching(self, reference: Reference, recorded: list[Version], stored: list[Version]) -> list[Version]:
        """Return the versions that have the reference's number, alias or hash, with the store's last."""
        if reference.alias is None:
            return [version for version in recorded + stored if version.number == reference.number]
        if aliased_number := self.aliases().get(reference.alias):
            return [version for version in stored if version.number == aliased_number]
        return [version for version in recorded + stored if reference.is_hash_of(version)]

    def _find_local_copy(self, version: Version) -> _LocalCopy | None:
        if not version.sha256:
            return None
        for folder in self.folders.values():
            if bundle := folder.load_bundle(version.sha256):
                return _LocalCopy(folder.version_folder(version.sha256), bundle)
        return None

    def _download_folder(self, version: Version) -> Path:
        """Return where a version is downloaded to, inside a temporary folder that goes with this object."""
        # The hash is a tag, which anyone with an account can edit, and here it becomes part of a path.
        if not re.fullmatch("[0-9a-f]{64}", version.sha256 or ""):
            raise MissingVersion(f"{version} was not registered by threatscope: it names no bundle.")
        if self._downloads is None:
            self._downloads = Path(tempfile.mkdtemp(prefix="threatscope-"))
            weakref.finalize(self, shutil.rmtree, self._downloads, ignore_errors=True)
        return self._downloads / str(version.sha256)

    def _download_and_verify(self, version: Version, parts: Sequence[str]) -> Bundle:
        """Download those of the `parts` that are not here yet, and return the bundle if it has the version's hash."""
        folder = self._download_folder(version)
        if missing_parts := [part for part in parts if not (folder / part).is_dir()]:
            self._download(version, missing_parts, folder)
        try:
            bundle = Bundle.load(folder / BUNDLE)
        except ThreatscopeError as error:
            # The temporary folder's path would mean nothing to the reader.
            problem = str(error).replace(f"{folder / BUNDLE}/", "").replace(str(folder / BUNDLE), "it")
        else:
            if bundle.sha256 == version.sha256:
                return bundle
            problem = "It has another hash than the one that was registered."
        shutil.rmtree(folder)
        raise MissingVersion(
            f"The store's bundle of {version} cannot be used. {problem}\nRestore MLflow's artifacts; or, if it "
            "has been a champion, delete the version in MLflow and run `threatscope sync` in a clone that has it."
        )

    def _download(self, version: Version, parts: Sequence[str], folder: Path) -> None:
        """Download the `parts` into `folder`, each whole or not at all. The version is found by its bundle's hash."""
        stored = next((candidate for candidate in self.in_store() if candidate.sha256 == version.sha256), None)
        if stored is None:
            raise MissingVersion(
                f"The bundle of {version}, {short_hash(version.sha256)}, is neither in the store nor whole in "
                "releases/. Run `dvc pull`; or run `threatscope sync` in a clone that has it."
            )
        from threatscope.release.registry.mlflow_versions import download

        folder.mkdir(exist_ok=True)
        for part in parts:
            with self.store.translate_errors(), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                download(self.store, stored, part, Path(scratch))
                Path(scratch, part).rename(folder / part)


def all_champions(entries: Sequence[Entry]) -> list[Version]:
    """Return each version that has ever been in service, once, by number."""
    last_entry_by_bundle = {entry.bundle_sha256: entry for entry in history.changes(entries) if entry.bundle_sha256}
    versions = [Version.from_entry(entry) for entry in last_entry_by_bundle.values()]
    return sorted(versions, key=lambda version: version.number)
