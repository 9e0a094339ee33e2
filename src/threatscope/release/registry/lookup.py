"""A model's name, and the bundle that it means now."""

from contextlib import suppress
from typing import NamedTuple

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.release.audit_log import history
from threatscope.release.audit_log.record import Record
from threatscope.release.registry.names import Reference, Version
from threatscope.runtime.bundle import Bundle


class Answer(NamedTuple):
    bundle: Bundle
    version: str


class Lookup:
    def __init__(self, project: ProjectPaths, settings: Tracking, model: str) -> None:
        self.reference = Reference.parse(model)
        self.record = Record(project, settings, self.reference.name)

    def answer(self) -> Answer:
        """In a project with its own store, the champion comes from files alone, without importing MLflow."""
        catalogue = self.record.versions
        if catalogue.is_shared or not self.reference.is_champion:
            return self.asked()
        champion = history.champion(self.record.entries(with_store=False))
        version = Version.from_entry(champion) if champion else self.record.resolve(self.reference)
        bundle = catalogue.bundle(version)
        if catalogue.folders and not any(
            folder.version(bundle.sha256).exists() for folder in catalogue.folders.values()
        ):
            with suppress(OSError):  # A full disk must not stop a scan.
                catalogue.save_local_copy(version)
        catalogue.forget_downloads()
        return Answer(bundle, str(version))

    def asked(self, loaded: Bundle | None = None) -> Answer:
        """From all copies of the record, and the store. A bundle that is `loaded` already is not fetched again."""
        version = self.record.resolve(self.reference)
        if loaded and loaded.sha256 == version.sha256:
            return Answer(loaded, str(version))
        try:
            return Answer(self.record.versions.bundle(version), str(version))
        finally:
            self.record.versions.forget_downloads()
