"""The copy of a model's record that MLflow holds, as parameters of runs in the experiment `threatscope-promotions`.

MLflow refuses to change a parameter, so of two writers who claim the next entry's number only one wins. The
experiment's first run, the index run, has these parameters for all models:

    format                         2, once the store has been migrated from format 1
    chain/NAME/GENERATION/NUMBER   the hash of an entry
    texts/NAME/GENERATION          the id of another run, whose parameters HASH/PIECE hold the entries' JSON

The texts lie apart so that a server which asks for news does not fetch them, and one which starts gets them all in one
call. When this copy has to be replaced, the whole chain is written again as a new generation, and the old one stays.
"""

import json
import re
from collections.abc import Mapping, Sequence

from threatscope.release.audit_log import migration
from threatscope.release.registry import write_once
from threatscope.release.registry.mlflow_versions import model_names
from threatscope.release.registry.store import Store
from threatscope.release.version_files import short_hash
from threatscope.runtime.record.entries import FORMAT, DamagedRecord, Entry, check_chain, refuse_newer_entry

EXPERIMENT = "threatscope-promotions"
_FORMAT_KEY = "format"  # Once this parameter is set, no alias puts a version into service.
_SOURCE = "The record in MLflow"  # As errors name it.


class MlflowCopy:
    """The copy as it was when this object was made. Making one only reads, so a read-only account can."""

    def __init__(self, store: Store, name: str, index_run: write_once.ParameterRun | None = None) -> None:
        self.store = store
        self.name = name
        self._index_run = index_run or write_once.find_first_run(store, EXPERIMENT)
        self._params = self._index_run.params if self._index_run else {}
        self.is_migrated = _FORMAT_KEY in self._params
        refuse_newer_entry(int(self._params.get(_FORMAT_KEY, FORMAT)), _SOURCE)
        self._generation = self._latest_generation()
        self._hashes = self._hashes_of(self._generation)

    def read(self, known: Mapping[str, Entry]) -> list[Entry]:
        """Return the entries, oldest first. Their texts are not fetched if all of them are `known` by their hashes."""
        if not self.is_migrated:
            return migration.read_format_1(self.store, self.name, self._params)
        texts = {}
        if any(sha256 not in known for sha256 in self._hashes):
            texts = self._fetch_texts()
        entries = [known.get(sha256) or _entry_from_pieces(texts, sha256) for sha256 in self._hashes]
        check_chain(entries, self.name, _SOURCE)
        return entries

    def write(self, entries: Sequence[Entry], rewrite: bool = False) -> bool:
        """Make the store hold `entries`. False means that another writer came first, so read it again.

        With `rewrite`, nothing that the store holds is relied on, and all entries are written as a new generation.
        """
        hashes = [entry.sha256 for entry in entries]
        if hashes == self._hashes and not rewrite:
            return True
        index_run = self._index_run
        if index_run is None or index_run.is_deleted:
            index_run = _writable_index_run(self.store)

        stored_count = len(self._hashes)
        if hashes[:stored_count] == self._hashes and not rewrite:
            generation = self._generation
            new_entries = entries[stored_count:]
        else:
            generation = self._generation + 1
            new_entries = entries

        texts_key = self._texts_key(generation)
        texts_run_id = self._params.get(texts_key)
        if not texts_run_id:
            texts_run_id = write_once.create_run_after(self.store, index_run, f"{self.name} entries")
        write_once.set_params_even_if_deleted(self.store, texts_run_id, _as_pieces(new_entries))

        # The first claims of a generation name its run of texts, so of two such runs only one comes to count.
        claims = {texts_key: texts_run_id}
        for entry in new_entries:
            claims[self._hash_key(generation, entry.number)] = entry.sha256
        if not write_once.set_params(self.store, index_run.id, claims):
            return False
        self._generation = generation
        self._hashes = hashes
        self._params = self._params | {texts_key: texts_run_id}
        return True

    def _latest_generation(self) -> int:
        pattern = re.compile(rf"chain/{re.escape(self.name)}/(\d+)/\d+")
        matches = [pattern.fullmatch(key) for key in self._params]
        return max((int(match[1]) for match in matches if match), default=1)

    def _hashes_of(self, generation: int) -> list[str]:
        hashes: list[str] = []
        while sha256 := self._params.get(self._hash_key(generation, len(hashes) + 1)):
            hashes.append(sha256)
        return hashes

    def _fetch_texts(self) -> dict[str, str]:
        run_id = self._params.get(self._texts_key(self._generation))
        texts = write_once.read_params(self.store, run_id) if run_id else None
        if texts is None:
            raise DamagedRecord(f"The run with the entries of {self.name} is gone from MLflow.")
        return texts

    def _hash_key(self, generation: int, number: int) -> str:
        return f"chain/{self.name}/{generation}/{number:06}"

    def _texts_key(self, generation: int) -> str:
        return f"texts/{self.name}/{generation}"


def migrate_store(store: Store) -> None:
    """Write every model's record of format 1 as a chain, and mark the store. A kill leaves it to be done again."""
    index_run = _writable_index_run(store)
    params = index_run.params
    if _FORMAT_KEY in params:  # Another process has just done it.
        return
    for name in sorted(migration.models_with_entries(params) | model_names(store)):
        entries = migration.read_format_1(store, name, params)
        if not entries:
            continue
        if not MlflowCopy(store, name, index_run).write(entries):
            return  # Another process is at it. The caller reads the store again.
        write_once.set_params(store, index_run.id, migration.end_mark(name, params))
    write_once.set_params(store, index_run.id, {_FORMAT_KEY: str(FORMAT)})


def _writable_index_run(store: Store) -> write_once.ParameterRun:
    return write_once.ensure_first_run(store, EXPERIMENT, "record")


def _as_pieces(entries: Sequence[Entry]) -> dict[str, str]:
    """Return the entries' JSON, cut into pieces that fit a parameter, under the keys HASH/0, HASH/1 and so on."""
    pieces = {}
    for entry in entries:
        text = json.dumps(entry.as_json(), separators=(",", ":"))
        for index, start in enumerate(range(0, len(text), write_once.MAX_VALUE_CHARACTERS)):
            pieces[f"{entry.sha256}/{index}"] = text[start : start + write_once.MAX_VALUE_CHARACTERS]
    return pieces


def _entry_from_pieces(texts: Mapping[str, str], sha256: str) -> Entry:
    """Join the pieces of the entry with this hash, and check that they are that entry."""
    pieces: list[str] = []
    while piece := texts.get(f"{sha256}/{len(pieces)}"):
        pieces.append(piece)
    source = f"Entry {short_hash(sha256)} of the record in MLflow"
    entry = Entry.decode("".join(pieces).encode(), source)
    if entry.sha256 != sha256:
        raise DamagedRecord(f"{source} has been replaced by another entry.")
    return entry
