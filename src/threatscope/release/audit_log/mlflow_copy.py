"""The copy of a record that the tracking store holds, in the experiment `threatscope-promotions`.

Each entry's hash is a parameter of the experiment's first run. MLflow refuses to change a parameter, so of two writers
who claim the next number only one wins. The entries' texts are parameters of another run, so that a server which asks
for news does not fetch them, and one which starts gets them all in one call. When the store's copy has to be replaced,
the whole chain is written again as a new generation, and the old one stays behind.
"""

import json
import re
import time
from collections.abc import Mapping, Sequence
from itertools import count, takewhile

from mlflow.entities import Param, Run, ViewType
from mlflow.exceptions import MlflowException

from threatscope.release.audit_log import migration
from threatscope.release.audit_log.entries import FORMAT, DamagedRecord, Entry, check_chain, refuse_newer_entry
from threatscope.release.registry.names import REFERENCE
from threatscope.release.registry.store import Store, is_missing

EXPERIMENT = "threatscope-promotions"
PATIENCE_SECONDS = 10.0  # How long to wait for the process that created the experiment to create its run.
PIECE_CHARACTERS = 6000  # The most that a parameter holds.
_FORMAT_KEY = "format"  # Once this parameter is set, no alias puts a version into service.


class MlflowCopy:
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
        """The entries. Their texts are not fetched if all of them are `known` by their hashes."""
        if not self.is_migrated:
            return migration.converted(self.store, self.name, self._params)
        texts = {}
        if any(sha256 not in known for sha256 in self._hashes):
            texts = self._texts()
        entries = [known.get(sha256) or _entry_in(texts, sha256) for sha256 in self._hashes]
        check_chain(entries, self.name, "The record in MLflow")
        return entries

    def write(self, entries: Sequence[Entry], afresh: bool = False) -> bool:
        """Make the store hold `entries`. False means that another writer came first, so read it again.

        With `afresh`, nothing that the store holds is relied on.
        """
        hashes = [entry.sha256 for entry in entries]
        if hashes == self._hashes and not afresh:
            return True
        run = self._run if self._run and self._run.info.lifecycle_stage == "active" else _writable_run(self.store)
        is_extension = not afresh and hashes[: len(self._hashes)] == self._hashes
        generation = self._generation if is_extension else self._generation + 1
        new = entries[len(self._hashes) :] if is_extension else entries
        claims = {self._key(generation, entry.number): entry.sha256 for entry in new}

        texts_key = self._texts_key(generation)
        texts_run = self._params.get(texts_key) or self._create_texts_run(run)
        _write_texts(self.store, texts_run, new)
        # The first claims of a generation name its run of texts, so of two such runs only one comes to count.
        if not _write_once(self.store, run.info.run_id, {texts_key: texts_run} | claims):
            return False
        self._generation, self._hashes, self._params = generation, hashes, self._params | {texts_key: texts_run}
        return True

    def _texts(self) -> dict[str, str]:
        try:
            return self.store.client.get_run(self._params.get(self._texts_key(self._generation), "none")).data.params
        except MlflowException as error:
            if is_missing(error):
                raise DamagedRecord(f"The run with the entries of {self.name} is gone from MLflow.") from None
            raise

    def _key(self, generation: int, number: int) -> str:
        return f"chain/{self.name}/{generation}/{number:06}"

    def _texts_key(self, generation: int) -> str:
        return f"texts/{self.name}/{generation}"

    def _create_texts_run(self, record_run: Run) -> str:
        """It is dated after the record's run whatever this machine's clock says, because the first run is that one."""
        client, started = self.store.client, max(round(1000 * time.time()), record_run.info.start_time + 1)
        run_id = client.create_run(record_run.info.experiment_id, started, run_name=f"{self.name} entries").info.run_id
        client.set_terminated(run_id)
        return run_id


def _write_texts(store: Store, run_id: str, entries: Sequence[Entry]) -> None:
    pieces = {}
    for entry in entries:
        text = json.dumps(entry.as_json(), separators=(",", ":"))
        for piece, start in enumerate(range(0, len(text), PIECE_CHARACTERS)):
            pieces[f"{entry.sha256}/{piece}"] = text[start : start + PIECE_CHARACTERS]
    try:
        _write_once(store, run_id, pieces)
    except MlflowException:
        if store.client.get_run(run_id).info.lifecycle_stage == "active":
            raise
        store.client.restore_run(run_id)
        _write_once(store, run_id, pieces)


def _entry_in(texts: Mapping[str, str], sha256: str) -> Entry:
    source = f"Entry {sha256[:12]} of the record in MLflow"
    pieces = takewhile(bool, (texts.get(f"{sha256}/{piece}", "") for piece in count()))
    entry = Entry.decode("".join(pieces).encode(), source)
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
            if not MlflowCopy(store, name, run).write(entries):
                return  # Another process is at it. The caller reads the store again.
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
        if any(stored.get(key, value) != value for key, value in values.items()):
            return False
        if not values.keys() <= stored.keys():
            raise
    return True
