"""A model's name, and the bundle that it means now.

Importing MLflow takes several times as long as all else in a short scan. So a project remembers the last answer,
which holds while its own store's file is the same to the byte. A server is always asked.
"""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from threatscope.config.tracking import Tracking
from threatscope.errors import ThreatscopeError
from threatscope.files import read_json, sha256_of, write_json
from threatscope.inference.bundle import Bundle
from threatscope.project.layout import Project
from threatscope.project.stamps import database_of, tracking_uri

if TYPE_CHECKING:
    from threatscope.registry.store import Store


class Answer(NamedTuple):
    bundle: Bundle
    version: str


class Lookup:
    def __init__(self, project: Project, settings: Tracking, model: str) -> None:
        self.project, self.settings, self.model = project, settings, model
        self.uri = tracking_uri(project, settings)
        self.folder = project.local / "looked-up" / hashlib.sha256(model.encode(errors="replace")).hexdigest()[:16]

    def answer(self) -> Answer:
        state = self._state()
        with suppress(OSError, ValueError, ThreatscopeError):  # There is none yet, or another process is replacing it.
            noted, bundle = read_json(self.folder / "answer.json"), Bundle.load(self.folder)
            if (noted["store"], noted["bundle"]) == (state, bundle.sha256):
                return Answer(replace(bundle, folder=Path(noted["version"])), noted["version"])
        answer = self.asked()
        if state and state == self._state():
            with suppress(OSError):  # A full disk must not stop a scan.
                answer.bundle.save(self.folder)
                noted = {"store": state, "bundle": answer.bundle.sha256, "version": answer.version}
                write_json(self.folder / "answer.json", noted)
        return answer

    def asked(self, loaded: Bundle | None = None) -> Answer:
        """From the store itself. A bundle that is `loaded` already is not fetched again."""
        from threatscope.registry.versions import fetch_bundle, resolve

        with self._store.speaking():
            version = resolve(self._store, self.model)
            if loaded and loaded.sha256 == version.tags.get("bundle_sha256"):
                return Answer(loaded, str(version))
            return Answer(fetch_bundle(self._store, version), str(version))

    @cached_property
    def _store(self) -> "Store":
        from threatscope.registry.store import Store

        return Store(self.project, self.settings, self.uri)

    def _state(self) -> str | None:
        database = database_of(self.uri)
        if not (database and database.is_file() and self.project.params.is_file()):
            return None
        return None if Path(f"{database}-wal").exists() else sha256_of(database)  # Changes may wait in that log.
