"""A model's record, which alone decides what is in service. It is kept in up to three places.

- `machine`: in git's own folder, where no checkout and no `git clean` reaches.
- `releases`: in the project, from where git and DVC take it to other clones.
- `store`: in MLflow, for machines that have no clone.

The record is the copy that holds all the entries of the others. A shorter copy is only behind, and is brought up to
date. Copies that have forked are refused until someone chooses one. An entry takes effect when it is written to the
place that all writers share: the store if it is not the project's own, and otherwise this machine's copy, under a lock.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.release.audit_log import history
from threatscope.release.audit_log.entries import DamagedRecord, Entry, common_length, covers, most_complete
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import Reference, Version

if TYPE_CHECKING:
    from threatscope.release.audit_log.mlflow_copy import MlflowCopy
    from threatscope.release.registry.champion_alias import ChampionAlias

logger = logging.getLogger(__name__)

MOST_ROUNDS = 20  # Of reading and writing, while other writers keep coming first.
_PROCESS = "this process"  # What it has read before counts as a copy, so that a server never steps back in time.


@dataclass
class _Reading:
    """Every copy, as it was at one time."""

    copies: dict[str, list[Entry]]
    store_copy: "MlflowCopy | None" = None
    mirror: "ChampionAlias | None" = None


class Record:
    def __init__(self, project: ProjectPaths, settings: Tracking, name: str, uri: str | None = None) -> None:
        if not Reference.parse(name).is_bare:
            raise UsageError(f"{name} names a version. Give the model's name alone.")
        self.project, self.name = project, name
        self.versions = ModelVersions(project, settings, name, uri)
        self._known: list[Entry] = []
        self._warned: set[str] = set()

    def entries(self, with_store: bool = True) -> list[Entry]:
        """The record, oldest entry first. This only reads. Without the store, it does not import MLflow."""
        return self._agreed(self._read(with_store))

    def refresh(self) -> list[Entry]:
        """The record, after a `sync` if one is due and this account may write. A failure to write is only a warning."""
        reading = self._read()
        entries = self._agreed(reading)
        # Upgrading a shared store shuts out older clients, so it is left to the commands that write anyway.
        is_unmigrated = self.versions.is_shared and reading.store_copy and not reading.store_copy.is_migrated
        if is_unmigrated or self._is_settled(reading, entries):
            return entries
        try:
            return self.sync()
        except (ThreatscopeError, OSError) as error:
            self.warn(
                f"MLflow's alias or a copy of the record of {self.name} is out of date, and cannot be corrected from "
                f"here. What is served follows the record. {error}",
                occasion=f"{len(entries)} entries, alias on {reading.mirror and reading.mirror.alias}",
            )
            return self._known

    def resolve(self, reference: Reference) -> Version:
        return self.versions.resolve(reference, self.refresh())

    def sync(self, runs: Mapping[str, str] = {}) -> list[Entry]:
        """Bring the store and this machine's copy up to date, enter a moved alias as a request, and put it back.

        Champions that the store lacks are registered in it. `runs` is as for `Catalogue.fill_store`.
        """
        with self._writing():
            for _ in range(MOST_ROUNDS):
                reading = self._read()
                if self._settle(reading, self._agreed(reading), runs):
                    return self._known
        raise self._too_busy()

    def append(self, entry: Entry, basis: list[Entry]) -> Entry:
        """Add an entry. A change of champion is refused if the champion is no longer the one of `basis`."""
        with self._writing():
            for _ in range(MOST_ROUNDS):
                reading = self._read()
                entries = self._agreed(reading)
                if not self._is_settled(reading, entries):
                    self.sync()
                    reading = self._read()
                    entries = self._agreed(reading)
                self.refuse_away_from_its_store(entries)
                if entry.action in history.CHANGES and history.changes(entries) != history.changes(basis):
                    raise ThreatscopeError(
                        f"The champion of {self.name} has changed meanwhile. Nothing was done; run the command again."
                    )
                if claimed := self._claim(reading, entries, entry):
                    try:
                        self.sync()
                    except (ThreatscopeError, OSError) as error:
                        self.warn(f"The entry is made, but MLflow does not show it. Run `threatscope sync`. {error}")
                    return claimed
        raise self._too_busy()

    def merge(self, keep: str, entry: Entry) -> Entry | None:
        """End a fork or mend a damaged copy, by keeping the copy in the place `keep`.

        If the others have entries that it lacks, `entry` is added with those inside it, and returned.
        """
        with self._writing():
            reading = self._read(trusted=keep)
            if not (kept := reading.copies.get(keep)):
                raise UsageError(f"The copy `{keep}` has no record of {self.name}, so it cannot be kept.")
            # A copy that only goes on from the kept one has not forked from it.
            kept = most_complete([copy for copy in reading.copies.values() if covers(copy, kept)]) or kept
            lost = {
                other.sha256: other.as_json()
                for copy in reading.copies.values()
                for other in copy
                if not covers(kept, [other])
            }
            merged = None
            if lost:
                merged = self._completed(entry.model_copy(update={"set_aside": list(lost.values())}), kept)
                kept = [*kept, merged]
            if reading.store_copy and not reading.store_copy.write(kept, afresh=keep != "store"):
                raise self._too_busy()
            for folder in self.versions.folders.values():
                folder.write(kept)
            self._known = kept
            self.sync()
            return merged

    def write_releases(self) -> list[Entry]:
        """Bring the entries in `releases/` up to date, and return them.

        Commands that only read leave that folder alone, because git refuses to pull or switch over untracked files.
        """
        with self._writing():
            entries = self.entries(with_store=False)
            self.versions.folders["releases"].write(entries)
            return entries

    def refuse_away_from_its_store(self, entries: list[Entry]) -> None:
        if self._is_away_from_its_store(entries):
            raise ThreatscopeError(
                f"The record of {self.name} is kept in a shared store, whose servers would not see this change. "
                "Set MLFLOW_TRACKING_URI to it; or, to go on without it, set tracking.uri to sqlite:///mlflow.db."
            )

    def warn(self, message: str, occasion: str | None = None) -> None:
        """Once for each occasion, by default each message, because a server asks again every few seconds."""
        if (key := occasion or message) not in self._warned:
            self._warned.add(key)
            logger.info(message)

    def _read(self, with_store: bool = True, trusted: str | None = None) -> _Reading:
        """If one place is `trusted`, other copies that are damaged are left out."""
        # A record of format 1 follows the store's alias until it is migrated, so it is not held against the store.
        is_provisional = with_store and self.versions.has_store and all(entry.format == 1 for entry in self._known)
        reading = _Reading({} if is_provisional else {_PROCESS: self._known})

        @contextmanager
        def advised(place: str) -> Iterator[None]:
            try:
                yield
            except DamagedRecord as error:
                if trusted in (None, place):
                    other = "machine" if place == "releases" else "releases"
                    raise DamagedRecord(
                        f"{error}\nRestore it; or, to replace it with another copy, "
                        f"run `threatscope sync {self.name} --keep {other} --reason ...`."
                    ) from None

        for place, folder in self.versions.folders.items():
            with advised(place):
                reading.copies[place] = folder.read()
        if with_store and self.versions.has_store:
            from threatscope.release.audit_log.mlflow_copy import MlflowCopy
            from threatscope.release.registry.champion_alias import ChampionAlias

            store = self.versions.store
            known = {entry.sha256: entry for copy in reading.copies.values() for entry in copy}
            with store.translate_errors(), advised("store"):
                # The alias first. A writer moves it after making its entry, so the entry is then sure to be seen.
                reading.mirror = ChampionAlias(store, self.name)
                reading.store_copy = MlflowCopy(store, self.name)
                reading.copies["store"] = reading.store_copy.read(known)
        return reading

    def _agreed(self, reading: _Reading) -> list[Entry]:
        if (entries := most_complete([*reading.copies.values(), []])) is not None:
            self._known = entries
            return entries
        copies = {place: copy for place, copy in reading.copies.items() if copy}
        longest = max(copies.values(), key=len)
        shared = min(common_length(longest, copy) for copy in copies.values() if not covers(longest, copy))
        lines = [
            f"The copies of the record of {self.name} disagree from entry {shared + 1} on:",
            *(
                f"  {place}: {len(copy)} entries, the last `{copy[-1].action}` of version {copy[-1].version} "
                f"at {copy[-1].when[:19]}"
                for place, copy in copies.items()
            ),
            f"Check that MLFLOW_TRACKING_URI is right. Then choose one with `threatscope sync {self.name} --keep "
            "store|releases|machine --reason ...`, which keeps the other entries inside a new one.",
        ]
        raise ThreatscopeError("\n".join(lines))

    def _is_settled(self, reading: _Reading, entries: list[Entry]) -> bool:
        store_copy, mirror = reading.store_copy, reading.mirror
        if store_copy and mirror and not (store_copy.is_migrated and mirror.shows(entries)):
            return False
        return all(covers(reading.copies.get(place, entries), entries) for place in ("machine", "store"))

    def _settle(self, reading: _Reading, entries: list[Entry], runs: Mapping[str, str]) -> bool:
        """One round of `sync`. False means that another is needed."""
        if machine := self.versions.folders.get("machine"):
            machine.write(entries)
        if reading.store_copy is None or reading.mirror is None:
            return True
        from threatscope.release.audit_log.mlflow_copy import migrate

        store = self.versions.store
        with store.translate_errors():
            if not reading.store_copy.is_migrated:
                migrate(store)
                return False
            if not reading.store_copy.write(entries):
                return False
            if not self._is_away_from_its_store(entries) and (request := reading.mirror.request(entries)):
                if self._claim(reading, entries, request):
                    logger.info(f"{self.name}: {request.reason} That is entered as a request, and the alias goes back.")
                return False
            self.versions.fill_store(entries, runs)
            has_moved_alias = reading.mirror.update(entries)
        # If the record has grown meanwhile, the alias may just have been set behind another writer's.
        return not has_moved_alias or self.entries() == entries

    def _claim(self, reading: _Reading, entries: list[Entry], entry: Entry) -> Entry | None:
        """Write the next entry where it takes effect. None means that another writer came first."""
        extended = [*entries, self._completed(entry, entries)]
        if self.versions.is_shared and reading.store_copy:
            with self.versions.store.translate_errors():
                if not reading.store_copy.write(extended):
                    return None
        else:
            self.versions.folders["machine"].write(extended)
        self._known = extended
        return extended[-1]

    def _completed(self, entry: Entry, entries: list[Entry]) -> Entry:
        champion = history.champion(entries)
        fields = {"previous": champion.version if champion else None, "shared_store": self.versions.is_shared}
        return entry.model_copy(update=fields).following(entries)

    def _is_away_from_its_store(self, entries: list[Entry]) -> bool:
        """Whether the last entry was made in a shared store, and nothing names a store here."""
        is_default = not (os.environ.get("MLFLOW_TRACKING_URI") or self.versions.settings.uri)
        return is_default and not self.versions.is_shared and bool(entries) and entries[-1].shared_store

    def _writing(self) -> AbstractContextManager[object]:
        """Processes of one machine take turns. The lock goes when its process dies."""
        if (machine := self.versions.folders.get("machine")) is None:
            return nullcontext()
        from filelock import FileLock

        return FileLock(f"{machine.path}.lock", is_singleton=True)

    def _too_busy(self) -> ThreatscopeError:
        return ThreatscopeError(f"Others keep writing to the record of {self.name}. Run the command again.")
