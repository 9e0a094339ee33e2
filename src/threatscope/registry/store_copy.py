"""The copy of a record that the tracking store holds, in one run of the experiment `threatscope-promotions`.

An entry is an artifact, and its hash is a parameter. MLflow refuses to change a parameter, so of two writers who
claim the next number only one wins. When a fork is resolved against the store, the whole chain is written again as
a new generation, and the old one stays behind.
"""

import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import mlflow
from mlflow.entities import Param, Run, ViewType
from mlflow.exceptions import MlflowException

from threatscope.registry import migration
from threatscope.registry.names import REFERENCE
from threatscope.registry.store import Store
from threatscope.release.entries import FORMAT, DamagedRecord, Entry, check_chain, refuse_newer_entry

EXPERIMENT = "threatscope-promotions"
PATIENCE_SECONDS = 10.0  # How long to wait for the process that created the experiment to create its run.
_FORMAT_KEY = "format"  # Once this parameter is set, no alias puts a version into service.


class StoreCopy:
    """The copy as it was when this object was made. Making one only reads, so a read-only account can."""

    def __init__(self, store: Store, name: str, run: Run | None = None) -> None:
        self.store, self.name = store, name
        self._run = run or _find_run(store)
        self._params: dict[str, str] = self._run.data.params if self._run else {}
        self.is_migrated = _FORMAT_KEY in self._params
        refuse_newer_entry(int(self._params.get(_FORMAT_KEY, FORMAT)), "The record in MLflow")

        pattern = re.compile(rf"chain/{re.escape(name)}/(\d+)/\d+")
        self._generation = max((int(found[1]) for found in map(pattern.fullmatch, self._params) if found), default=1)
        self._hashes: list[str] = []
        while sha256 := self._params.get(self._key(self._generation, len(self._hashes) + 1)):
            self._hashes.append(sha256)

    def read(self, known: Mapping[str, Entry]) -> list[Entry]:
        """The entries. Those that are `known` by their hashes are not downloaded."""
        if not self.is_migrated:
            return migration.converted(self.store, self.name, self._params)
        entries = [known.get(sha256) or self._downloaded(sha256) for sha256 in self._hashes]
        check_chain(entries, self.name, "The record in MLflow")
        return entries

    def write(self, entries: Sequence[Entry], afresh: bool = False) -> bool:
        """Make the store hold `entries`. False means that another writer came first, so read it again.

        With `afresh`, nothing that the store holds is relied on.
        """
        hashes = [entry.sha256 for entry in entries]
        if hashes == self._hashes and not afresh:
            return True
        client, run_id = self.store.client, _writable_run(self.store).info.run_id
        is_extension = not afresh and hashes[: len(self._hashes)] == self._hashes
        generation = self._generation if is_extension else self._generation + 1
        new = entries[len(self._hashes) :] if is_extension else entries
        for entry in new:
            client.log_text(run_id, entry.encoded().decode(), self._artifact(entry.sha256))
        if not _write_once(self.store, run_id, {self._key(generation, entry.number): entry.sha256 for entry in new}):
            return False
        self._generation, self._hashes = generation, hashes
        return True

    def _key(self, generation: int, number: int) -> str:
        return f"chain/{self.name}/{generation}/{number:06}"

    def _artifact(self, sha256: str) -> str:
        return f"{self.name}/{sha256}.json"

    def _downloaded(self, sha256: str) -> Entry:
        source = f"The artifact {self._artifact(sha256)} of the record in MLflow"
        if self._run is None or not re.fullmatch("[0-9a-f]{64}", sha256):
            raise DamagedRecord(f"{source} is not named by a hash.")
        address = f"{self._run.info.artifact_uri}/{self._artifact(sha256)}"
        with tempfile.TemporaryDirectory() as scratch:
            path = mlflow.artifacts.download_artifacts(address, dst_path=scratch, tracking_uri=self.store.uri)
            entry = Entry.decode(Path(path).read_bytes(), source)
        if entry.sha256 != sha256:
            raise DamagedRecord(f"{source} has been replaced by another entry.")
        return entry


def migrate(store: Store) -> None:
    """Write every model's record of format 1 as a chain, and mark the store. A kill leaves it to be done again."""
    run = _writable_run(store)
    params = run.data.params
    if _FORMAT_KEY in params:  # Another process has just done it.
        return
    names = {key.partition("/")[0] for key in params if re.fullmatch(r"[\w-]+/\d{6}", key)}
    token = None
    while True:
        page = store.client.search_registered_models(page_token=token)
        names.update(model.name for model in page if REFERENCE.fullmatch(model.name))
        if not (token := page.token):
            break
    for name in sorted(names):
        if entries := migration.converted(store, name, params):
            StoreCopy(store, name, run).write(entries)
            end_key = migration.old_key(name, len(migration.old_keys(name, params)) + 1)
            _write_once(store, run.info.run_id, {end_key: migration.END_MARK})
    _write_once(store, run.info.run_id, {_FORMAT_KEY: str(FORMAT)})


def _find_run(store: Store) -> Run | None:
    """Also if someone has deleted it in the UI, which only hides it."""
    if (experiment := store.client.get_experiment_by_name(EXPERIMENT)) is None:
        return None
    runs = store.client.search_runs([experiment.experiment_id], "", ViewType.ALL, 1, ["start_time ASC"])
    return runs[0] if runs else None


def _writable_run(store: Store) -> Run:
    """Whoever creates the experiment creates the run. Experiments' names are unique, and runs' are not."""
    client = store.client
    experiment, created = store.experiment(EXPERIMENT)
    deadline = time.monotonic() + (0 if created else PATIENCE_SECONDS)
    while (run := _find_run(store)) is None:
        if time.monotonic() < deadline:
            time.sleep(0.2)
        else:
            client.set_terminated(client.create_run(experiment.experiment_id, run_name="record").info.run_id)
    if run.info.lifecycle_stage == "deleted":
        client.restore_run(run.info.run_id)
    return run


def _write_once(store: Store, run_id: str, values: Mapping[str, str]) -> bool:
    """Set parameters, and return whether they now have these values."""
    try:
        store.client.log_batch(run_id, params=[Param(*item) for item in values.items()], synchronous=True)
    except MlflowException:
        stored = store.client.get_run(run_id).data.params
        if not values.keys() & stored.keys():
            raise
        return values.items() <= stored.items()
    return True
