"""A model's versions and their files, wherever they are: on this machine, in `releases/`, or in the store.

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
from typing import TYPE_CHECKING

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking, database_of, tracking_uri
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.release.audit_log import history
from threatscope.release.audit_log.entries import Entry
from threatscope.release.audit_log.folder_copy import RecordFolder
from threatscope.release.registry.names import Reference, Version
from threatscope.release.version_files import BUNDLE, PROVENANCE
from threatscope.runtime.bundle import Bundle

if TYPE_CHECKING:
    from threatscope.release.registry.store import Store


class MissingVersion(ThreatscopeError):
    """No place has a version's files."""


class ModelVersions:
    def __init__(self, project: ProjectPaths, settings: Tracking, name: str, uri: str | None = None) -> None:
        """`project` may be any folder, as on a machine that only serves. Then the store is the only place."""
        self.project, self.settings, self.name = project, settings, name
        self.uri = uri or tracking_uri(project, settings)
        self.folders: dict[str, RecordFolder] = {}
        if project.params.is_file() and (project.root / ".dvc").is_dir():
            self.folders["machine"] = RecordFolder(project.machine_releases / name, name)
            self.folders["releases"] = RecordFolder(project.releases / name, name)
        database = database_of(self.uri)
        # Any store but the project's own may have writers that these folders know nothing of.
        self.is_shared = not (self.folders and database and database.resolve() == project.database.resolve())

    @cached_property
    def store(self) -> "Store":
        from threatscope.release.registry.store import Store

        return Store(self.project, self.settings, self.uri)

    @property
    def has_store(self) -> bool:
        """A fresh clone has none of its own, and does not need one to scan or to read the record."""
        return self.is_shared or self.project.database.exists()

    def in_store(self) -> list[Version]:
        """The versions in the store."""
        if not self.has_store:
            return []
        from threatscope.release.registry.mlflow_versions import list_versions

        with self.store.translate_errors():
            return list_versions(self.store, self.name)

    def aliases(self) -> dict[str, int]:
        if not self.has_store:
            return {}
        from threatscope.release.registry.mlflow_versions import aliases

        with self.store.translate_errors():
            return aliases(self.store, self.name)

    def refuse_unknown(self, entries: Sequence[Entry]) -> None:
        if not entries and not self.in_store():
            raise UsageError(
                f"No model {self.name} is registered. "
                "`threatscope status` lists the models, and `dvc repro` registers them."
            )

    def resolve(self, reference: Reference, entries: Sequence[Entry]) -> Version:
        """The version that `reference` means. For the champion, only the record's `entries` count."""
        name = self.name
        if reference.is_champion and (champion := history.champion(entries)):
            return Version.from_entry(champion)
        self.refuse_unknown(entries)
        if reference.is_champion:
            raise UsageError(f"{name} has no champion. Run `threatscope promote {name}`, or use {name}@challenger.")

        stored = self.in_store()
        known = [*(Version.from_entry(entry) for entry in entries if entry.bundle_sha256), *stored]
        alias = reference.alias or ""
        if reference.number is not None:
            found = [version for version in known if version.number == reference.number]
        elif number := self.aliases().get(alias):
            found = [version for version in stored if version.number == number]
        elif re.fullmatch("[0-9a-f]{8,64}", alias):
            found = [version for version in known if (version.sha256 or "").startswith(alias)]
        else:
            found = []
        wanted = alias or f"version {reference.number}"
        if not found:
            latest = max((version.number for version in known), default=0)
            raise UsageError(f"{name} has no {wanted}. Its latest version is {name}/{latest}.")
        if len(hashes := sorted({str(version.sha256)[:12] for version in found})) > 1:
            raise UsageError(
                f"The record and the store know several bundles as {wanted} of {name}. "
                f"Name one by its hash: {format_list(f'{name}@{start}' for start in hashes)}."
            )
        return found[-1]

    def bundle(self, version: Version, from_store: bool = False) -> Bundle:
        """The version's bundle, checked against its hash. With `from_store`, as a machine without a clone gets it."""
        bundle = None if from_store else self._kept(version)[1]
        if bundle is None:
            bundle = self._downloaded(version, [BUNDLE])
        return replace(bundle, folder=Path(str(version)))  # As messages should name it.

    def files(self, version: Version) -> Path:
        """A folder with the version's BUNDLE and PROVENANCE, to be read only. It lasts as long as this object."""
        if folder := self._kept(version)[0]:
            return folder
        self._downloaded(version, [BUNDLE, PROVENANCE])
        return self._download_folder(version)

    def forget_downloads(self) -> None:
        """Delete what has been downloaded. A server would otherwise gather every champion that it has followed."""
        if "_downloads" in self.__dict__:
            shutil.rmtree(self.__dict__.pop("_downloads"), ignore_errors=True)

    def has_local_copy(self, version: Version) -> bool:
        """Whether the version's files are here, outside the store."""
        return self._kept(version)[0] is not None

    def save_local_copy(self, version: Version, place: str = "machine") -> None:
        """Put the version's files into one of `folders`, unless they are there and whole."""
        folder, sha256 = self.folders[place], str(version.sha256)
        if folder.bundle(sha256) is None:
            folder.keep(sha256, self.files(version))

    def fill_store(self, entries: Sequence[Entry], runs: Mapping[str, str]) -> None:
        """Register the champions that the store lacks and that are kept here, under their own numbers.

        `runs` gives the id of a bundle's run by the bundle's hash. Other bundles get a run that holds nothing else.
        """
        from threatscope.release.registry.mlflow_versions import create_version
        from threatscope.release.registry.runs import parent_run

        present = {version.sha256 for version in self.in_store()}
        for version in all_champions(entries):
            if version.sha256 not in present and (files := self._kept(version)[0]):
                run_id = runs.get(str(version.sha256)) or parent_run(self.store, f"{version} {version.sha256}")
                # Without this tag it does not compete for `challenger`, which in a new store is the committed model.
                tags = {key: value for key, value in version.tags.items() if key != "validation_sha256"}
                create_version(self.store, replace(version, tags=tags), run_id, files)

    def _kept(self, version: Version) -> tuple[Path, Bundle] | tuple[None, None]:
        for folder in self.folders.values():
            if version.sha256 and (bundle := folder.bundle(version.sha256)):
                return folder.version(version.sha256), bundle
        return None, None

    @cached_property
    def _downloads(self) -> Path:
        folder = tempfile.mkdtemp(prefix="threatscope-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def _download_folder(self, version: Version) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", version.sha256 or ""):
            raise MissingVersion(f"{version} was not registered by threatscope: it names no bundle.")
        return self._downloads / str(version.sha256)

    def _download(self, version: Version, parts: Sequence[str]) -> None:
        if (stored := next((known for known in self.in_store() if known.sha256 == version.sha256), None)) is None:
            raise MissingVersion(
                f"The bundle of {version}, {str(version.sha256)[:12]}, is neither in the store nor whole in releases/. "
                "Run `dvc pull`; or run `threatscope sync` in a clone that has it."
            )
        from threatscope.release.registry.mlflow_versions import download

        folder = self._download_folder(version)
        folder.mkdir(exist_ok=True)
        for part in parts:
            with self.store.translate_errors(), tempfile.TemporaryDirectory(dir=self._downloads) as scratch:
                download(self.store, stored, part, Path(scratch))
                Path(scratch, part).rename(folder / part)

    def _downloaded(self, version: Version, parts: Sequence[str]) -> Bundle:
        """Download those of the parts that have not been, and return the bundle if it is the version's."""
        folder = self._download_folder(version)
        if missing := [part for part in parts if not (folder / part).is_dir()]:
            self._download(version, missing)
        try:
            bundle = Bundle.load(folder / BUNDLE)
        except ThreatscopeError as error:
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


def all_champions(entries: Sequence[Entry]) -> list[Version]:
    """Each version that has been in service, once, by number."""
    found = {
        entry.bundle_sha256: Version.from_entry(entry) for entry in history.changes(entries) if entry.bundle_sha256
    }
    return sorted(found.values(), key=lambda version: version.number)
