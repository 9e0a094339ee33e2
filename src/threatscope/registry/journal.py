"""The record of what was in service, kept in the tracking store. MLflow itself keeps no history of an alias.

Entries are parameters of one run. MLflow refuses to change a parameter, so the record is append-only, and of two
writers who claim the next number only one wins. A change takes three steps: claim the entry, move the alias,
close the entry. An open entry counts if and only if the alias has moved, so a kill at any point leaves the two
in agreement.
"""

import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal

from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException
from pydantic import ValidationError

from threatscope.config.section import Section
from threatscope.errors import ThreatscopeError
from threatscope.registry.store import Store
from threatscope.registry.versions import CHAMPION, aliases

EXPERIMENT = "threatscope-promotions"
FORMAT = 1
LEASE_SECONDS = 10.0  # How long to wait for another writer's open entry, before taking that writer for dead.
MOST_CHARACTERS = 6000  # Of a parameter's value.


class Entry(Section):
    format: int = FORMAT
    action: Literal["promote", "override", "rollback", "refused", "moved"]
    version: int | None  # What is in service afterwards; of a refusal, what was refused.
    previous: int | None
    when: str = ""
    who: str
    reason: str | None = None
    verdict: str | None = None
    blocked_by: list[str] = []
    bundle_sha256: str | None = None
    data_sha256: str | None = None
    test_sha256: str | None = None
    commit: str | None = None


def in_service(entries: list[Entry]) -> int | None:
    return next((entry.version for entry in reversed(entries) if entry.action != "refused"), None)


class Journal:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name

    @cached_property
    def run_id(self) -> str:
        """Whoever creates the experiment creates the run. Experiments' names are unique, and runs' are not."""
        client = self.store.client
        experiment, created = self.store.experiment(EXPERIMENT)
        deadline = time.monotonic() + (0 if created else LEASE_SECONDS)
        while not (runs := client.search_runs([experiment.experiment_id], "", ViewType.ALL, 1, ["start_time ASC"])):
            if time.monotonic() < deadline:
                time.sleep(0.2)
            else:
                client.set_terminated(client.create_run(experiment.experiment_id, run_name="record").info.run_id)
        if runs[0].info.lifecycle_stage == "deleted":
            client.restore_run(runs[0].info.run_id)
        return runs[0].info.run_id

    def entries(self) -> list[Entry]:
        """The record, oldest first. An alias that someone moved by hand is entered when it is noticed."""
        return self._agreed(wait=False)[0]

    def append(self, entry: Entry) -> Entry:
        """Enter a change and move the alias, unless the champion is no longer `entry.previous`."""
        while True:
            entries, number = self._agreed(wait=True)
            if entry.action != "refused" and in_service(entries) != entry.previous:
                raise ThreatscopeError(
                    f"{self.name}'s champion changed meanwhile, to version {in_service(entries)}. "
                    "Nothing was done; run the command again."
                )
            entry = entry.model_copy(update={"when": _now()})
            if self._claim(number, entry):
                break
        if entry.action != "refused":
            self._move_alias(entry.version)
            if not self._write_once(f"{self._key(number)}.closed", "done"):
                self._move_alias(in_service(self._read()[0]))
                raise ThreatscopeError(
                    f"This change to {self.name} took so long that another overtook it. Run the command again."
                )
        return entry

    def _agreed(self, wait: bool) -> tuple[list[Entry], int]:
        """The entries that count, and the next number. With `wait`, no entry is left open."""
        first_seen: dict[int, float] = {}
        while True:
            entries, number, unclosed = self._read()
            alias = aliases(self.store, self.name).get(CHAMPION)
            if unclosed is None and alias == in_service(entries):
                return entries, number
            if unclosed is None:
                reason = "The alias was moved outside threatscope, at some time before this."
                self._claim(
                    number,
                    Entry(
                        action="moved",
                        version=alias,
                        previous=in_service(entries),
                        when=_now(),
                        who="unknown",
                        reason=reason,
                    ),
                )
            elif alias == unclosed.version:
                self._write_once(f"{self._key(number - 1)}.closed", "done")
            elif not wait and alias == unclosed.previous:
                return entries, number
            elif time.monotonic() - first_seen.setdefault(number, time.monotonic()) > LEASE_SECONDS:
                self._write_once(f"{self._key(number - 1)}.closed", "abandoned")
            else:
                time.sleep(0.2)

    def _read(self) -> tuple[list[Entry], int, Entry | None]:
        """The closed entries, the next number, and the last entry if it is open."""
        stored = self.store.client.get_run(self.run_id).data.params
        entries, number, unclosed = [], 1, None
        while (key := self._key(number)) in stored:
            try:
                entry = Entry.model_validate_json(stored[key])
            except ValidationError:
                entry = None
            if entry is None or entry.format > FORMAT:
                raise ThreatscopeError(
                    f"Entry {key} of the promotion record is in a newer format. Upgrade threatscope."
                )
            closed = "done" if entry.action in ("refused", "moved") else stored.get(f"{key}.closed")
            entries += [entry] * (closed == "done")
            unclosed, number = None if closed else entry, number + 1
        return entries, number, unclosed

    def _key(self, number: int) -> str:
        return f"{self.name}/{number:06}"

    def _claim(self, number: int, entry: Entry) -> bool:
        # Fields at their defaults are written too: a later version's defaults may differ.
        if len(text := entry.model_dump_json()) > MOST_CHARACTERS:
            raise ThreatscopeError("The reason is too long for the record. Shorten it to 2,000 characters.")
        return self._write_once(self._key(number), text)

    def _write_once(self, key: str, value: str) -> bool:
        """Whether the key now has this value."""
        client = self.store.client
        try:
            client.log_param(self.run_id, key, value, synchronous=True)
        except MlflowException:
            if (stored := client.get_run(self.run_id).data.params.get(key)) is None:
                raise
            return stored == value
        return True

    def _move_alias(self, version: int | None) -> None:
        if version is None:
            with suppress(MlflowException):
                self.store.client.delete_registered_model_alias(self.name, CHAMPION)
        else:
            self.store.client.set_registered_model_alias(self.name, CHAMPION, str(version))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
