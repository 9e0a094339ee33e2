"""Reads and extends a model's record: the audit log that alone decides what is in service.

The record is kept in several copies, which `copies` describes. An entry takes effect when it is written to the place
that all writers share. That is the store, if it is not the project's own; and otherwise this machine's copy, under a
lock. The other copies, and MLflow's alias, are brought up to date afterwards.
"""

import logging
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.release.audit_log.copies import Copies, read_copies
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import Reference, Version
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry, covers, most_complete

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 20  # Of reading and writing, while other writers keep coming first.


class Record:
    """The record of the model `name`, in all its copies. `versions` finds that model's versions and their files.

    `uri` names an MLflow store in place of the one that the environment and `settings` name.
    """

    def __init__(self, project: ProjectPaths, settings: Tracking, name: str, uri: str | None = None) -> None:
        if not Reference.parse(name).is_bare:
            raise UsageError(f"{name} names a version. Give the model's name alone.")
        self.project = project
        self.name = name
        self.versions = ModelVersions(project, settings, name, uri)
        self._last_read: list[Entry] = []
        self._warnings_given: set[str] = set()

    def entries(self, with_store: bool = True) -> list[Entry]:
        """Return the entries, oldest first. This only reads. Without the store, it does not import MLflow."""
        _, entries = self._read(with_store)
        return entries

    def refresh(self) -> list[Entry]:
        """Return the entries, after a `sync` if one is due. A failure to write is only a warning."""
        copies, entries = self._read()
        # Migrating a shared store shuts out older clients, so it is left to the commands that write anyway.
        needs_migration = copies.mlflow_copy is not None and not copies.mlflow_copy.is_migrated
        if (self.versions.is_shared and needs_migration) or copies.are_up_to_date(entries):
            return entries
        try:
            return self.sync()
        except (ThreatscopeError, OSError) as error:
            alias_number = copies.alias.number if copies.alias else None
            self.warn_once(
                f"MLflow's alias or a copy of the record of {self.name} is out of date, and cannot be corrected from "
                f"here. What is served follows the record. {error}",
                key=f"{len(entries)} entries, alias on {alias_number}",
            )
            return self._last_read

    def resolve(self, reference: Reference) -> Version:
        """Return the version that `reference` means now."""
        return self.versions.resolve(reference, self.refresh())

    def sync(self, runs: Mapping[str, str] = {}) -> list[Entry]:
        """Bring the store and this machine's copy up to date, and return the entries.

        An alias that someone has moved is entered as a request, and put back. Champions that the store lacks are
        registered in it; `runs` gives the ids of their MLflow runs, where known, by their bundles' hashes.
        """
        with self._write_lock():
            for _ in range(MAX_ATTEMPTS):
                if self._try_to_sync(runs):
                    return self._last_read
        raise self._too_busy_error()

    def append(self, entry: Entry, basis: list[Entry]) -> Entry:
        """Add an entry, and return it numbered, dated and hashed.

        `basis` is the record on which the decision was made. A change of champion is refused if another has come since.
        """
        with self._write_lock():
            for _ in range(MAX_ATTEMPTS):
                copies, entries = self._read()
                if not copies.are_up_to_date(entries):
                    self.sync()
                    copies, entries = self._read()
                self.require_its_shared_store(entries)
                if entry.action in history.CHANGES and history.changes(entries) != history.changes(basis):
                    raise ThreatscopeError(
                        f"The champion of {self.name} has changed meanwhile. Nothing was done; run the command again."
                    )
                appended = self._try_to_append(copies, entries, entry)
                if appended is None:
                    continue
                try:
                    self.sync()
                except (ThreatscopeError, OSError) as error:
                    self.warn_once(f"The entry is made, but MLflow does not show it. Run `threatscope sync`. {error}")
                return appended
        raise self._too_busy_error()

    def merge(self, keep: str, entry: Entry) -> Entry | None:
        """End a fork or mend a damaged copy, by keeping the copy in the place `keep`.

        If the others have entries that it lacks, `entry` is added with those inside it, and returned.
        """
        with self._write_lock():
            copies = read_copies(self.versions, self._last_read, trusted=keep)
            kept = copies.by_place.get(keep)
            if not kept:
                raise UsageError(f"The copy `{keep}` has no record of {self.name}, so it cannot be kept.")
            # A copy that only goes on from the kept one has not forked from it.
            continuations = [copy for copy in copies.by_place.values() if covers(copy, kept)]
            kept = most_complete(continuations) or kept

            merge_entry = None
            if set_aside := [lost.as_json() for lost in copies.entries_missing_from(kept)]:
                merge_entry = self._as_next_entry(entry.model_copy(update={"set_aside": set_aside}), kept)
                kept = [*kept, merge_entry]
            if copies.mlflow_copy and not copies.mlflow_copy.write(kept, rewrite=keep != "store"):
                raise self._too_busy_error()
            for folder in self.versions.folders.values():
                folder.write(kept)
            self._last_read = kept
            self.sync()
            return merge_entry

    def write_releases(self) -> list[Entry]:
        """Bring the entries in `releases/` up to date, and return them.

        Commands that only read leave that folder alone, because git refuses to pull or switch over untracked files.
        """
        with self._write_lock():
            entries = self.entries(with_store=False)
            self.versions.folders["releases"].write(entries)
            return entries

    def require_its_shared_store(
        self, entries: list[Entry], risk: str = "whose servers would not see this change"
    ) -> None:
        """Raise ThreatscopeError if the record is kept in a shared store, and nothing names a store here.

        `risk` is the clause of the error that says why that store is needed.
        """
        if self._lacks_its_shared_store(entries):
            raise ThreatscopeError(
                f"The record of {self.name} is kept in a shared store, {risk}. "
                "Set MLFLOW_TRACKING_URI to it; or, to go on without it, set tracking.uri to sqlite:///mlflow.db."
            )

    def warn_once(self, message: str, key: str | None = None) -> None:
        """Log a warning once for each `key`, by default the message, because a server asks again every few seconds."""
        key = key or message
        if key not in self._warnings_given:
            self._warnings_given.add(key)
            logger.warning(message)

    def _read(self, with_store: bool = True) -> tuple[Copies, list[Entry]]:
        """Return every copy, and the entries that they agree on."""
        copies = read_copies(self.versions, self._last_read, with_store)
        entries = copies.agreed_entries()
        self._last_read = entries
        return copies, entries

    def _try_to_sync(self, runs: Mapping[str, str]) -> bool:
        """Make one attempt at `sync`. False means that the store has changed, and another attempt is needed."""
        copies, entries = self._read()
        if machine_folder := self.versions.folders.get("machine"):
            machine_folder.write(entries)
        if copies.mlflow_copy is None or copies.alias is None:
            return True
        from threatscope.release.audit_log.mlflow_copy import migrate_store

        store = self.versions.store
        with store.translate_errors():
            if not copies.mlflow_copy.is_migrated:
                migrate_store(store)
                return False
            if not copies.mlflow_copy.write(entries):
                return False
            request = None if self._lacks_its_shared_store(entries) else copies.alias.request_entry(entries)
            if request:
                if self._try_to_append(copies, entries, request):
                    logger.warning(
                        f"{self.name}: {request.reason} That is entered as a request, and the alias goes back."
                    )
                return False
            self.versions.register_missing_champions(entries, runs)
            has_moved_alias = copies.alias.update(entries)
        # If the record has grown meanwhile, the alias may just have been set behind another writer's.
        return not has_moved_alias or self.entries() == entries

    def _try_to_append(self, copies: Copies, entries: list[Entry], entry: Entry) -> Entry | None:
        """Write `entry` after `entries` where it takes effect. None means that another writer came first."""
        extended = [*entries, self._as_next_entry(entry, entries)]
        if self.versions.is_shared and copies.mlflow_copy:
            with self.versions.store.translate_errors():
                if not copies.mlflow_copy.write(extended):
                    return None
        else:
            self.versions.folders["machine"].write(extended)
        self._last_read = extended
        return extended[-1]

    def _as_next_entry(self, entry: Entry, entries: list[Entry]) -> Entry:
        """Fill in the fields that depend on the record so far, and chain the entry to it."""
        champion = history.champion(entries)
        fields = {"previous": champion.version if champion else None, "shared_store": self.versions.is_shared}
        return entry.model_copy(update=fields).chained_after(entries)

    def _lacks_its_shared_store(self, entries: list[Entry]) -> bool:
        """Return whether the last entry was made in a shared store, and nothing names a store here."""
        is_store_named = os.environ.get("MLFLOW_TRACKING_URI") or self.versions.settings.uri
        if is_store_named or self.versions.is_shared or not entries:
            return False
        return entries[-1].shared_store

    def _write_lock(self) -> AbstractContextManager[object]:
        """Return the lock by which processes of one machine take turns. It is reentrant, and goes with its process."""
        machine_folder = self.versions.folders.get("machine")
        if machine_folder is None:
            return nullcontext()
        from filelock import FileLock

        return FileLock(f"{machine_folder.path}.lock", is_singleton=True)

    def _too_busy_error(self) -> ThreatscopeError:
        return ThreatscopeError(f"Others keep writing to the record of {self.name}. Run the command again.")
