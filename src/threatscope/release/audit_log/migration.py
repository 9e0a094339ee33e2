"""Reads a record of format 1, as threatscope 0.1.0 wrote it, into a chain of entries.

In format 1, each entry was the parameter NAME/NUMBER of one MLflow run, and the alias `champion` had the last word.
The result depends on the store alone. So every machine arrives at the same chain, whether or not it may write it.
"""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from threatscope.release.registry.mlflow_versions import aliases, list_mlflow_versions, to_version
from threatscope.release.registry.names import CHAMPION, Version
from threatscope.release.registry.store import Store
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import FORMAT, DamagedRecord, Entry, refuse_newer_entry

# Read as a format 1 entry, this makes an older threatscope ask to be upgraded before it moves the alias.
_END_MARK = json.dumps({"format": FORMAT})


def read_format_1(store: Store, name: str, params: Mapping[str, str]) -> list[Entry]:
    """Return the entries of the model `name` among a run's `params`, as a chain.

    If the alias names another champion than the entries do, the chain ends with a `moved` entry that says so.
    """
    mlflow_versions = {int(version.version): version for version in list_mlflow_versions(store, name)}
    versions = {number: to_version(version) for number, version in mlflow_versions.items()}
    alias = aliases(store, name).get(CHAMPION)

    chain: list[Entry] = []
    for key in _entry_keys(name, params):
        fields = _parse_entry(key, params[key])
        if _took_effect(fields, params.get(f"{key}.closed"), alias):
            chain.append(_to_entry(name, fields, versions).chained_after(chain))

    # Format 1 set no such tag. So this store has been migrated and has lost its record, and its alias proves nothing.
    if any("verdict" in version.tags for version in mlflow_versions.values()):
        return chain
    champion = history.champion(chain)
    champion_sha256 = champion.bundle_sha256 if champion else None
    aliased_sha256 = versions[alias].sha256 if alias in versions else None
    if aliased_sha256 == champion_sha256:
        return chain

    # Nothing says when the alias was moved, but it was after the last entry, and after its version was registered.
    earlier_times = []
    if chain:
        earlier_times.append(datetime.fromisoformat(chain[-1].when))
    if alias in mlflow_versions:
        earlier_times.append(datetime.fromtimestamp(mlflow_versions[alias].creation_timestamp / 1000, UTC))
    moved = {
        "format": 1,
        "action": "moved",
        "version": alias,
        "previous": champion.version if champion else None,
        "when": max(earlier_times).isoformat(timespec="microseconds"),
        "who": "unknown",
        "reason": "The alias was moved outside threatscope, at some time after this.",
    }
    return [*chain, _to_entry(name, moved, versions).chained_after(chain)]


def models_with_entries(params: Mapping[str, str]) -> set[str]:
    """Return the names of the models that have entries of format 1 among a run's `params`."""
    return {key.partition("/")[0] for key in params if re.fullmatch(r"[\w-]+/\d{6}", key)}


def end_mark(name: str, params: Mapping[str, str]) -> dict[str, str]:
    """Return the parameter that closes a model's record of format 1, so that an older threatscope cannot extend it."""
    next_number = len(_entry_keys(name, params)) + 1
    return {_entry_key(name, next_number): _END_MARK}


def _took_effect(fields: Mapping[str, Any], closed: str | None, alias: int | None) -> bool:
    """Return whether an entry counted. A promotion was entered first, then moved the alias, and was then `closed`."""
    if fields["action"] in ("refused", "moved"):
        return True
    if closed is None:  # Its process was killed. It counted if, and only if, the alias had moved by then.
        return bool(fields["version"] == alias)
    return closed == "done"


def _to_entry(name: str, old_fields: Mapping[str, Any], versions: Mapping[int, Version]) -> Entry:
    """Return an entry of format 1 with what its version in the store can add: the bundle's hash and the tags."""
    fields = {**old_fields, "model": name}
    if version := versions.get(fields["version"]):
        if fields["action"] == "moved":  # Such entries named no bundle.
            for key in ("bundle_sha256", "data_sha256", "commit"):
                fields[key] = version.tags.get(key)
        if fields["bundle_sha256"] == version.sha256:
            fields["tags"] = dict(version.tags)
    return Entry.parse(fields, f"The record of {name}")


def _entry_keys(name: str, params: Mapping[str, str]) -> list[str]:
    """Return the keys of a model's entries, in order, up to the first that is missing or is the end mark."""
    keys: list[str] = []
    while True:
        key = _entry_key(name, len(keys) + 1)
        if key not in params or params[key] == _END_MARK:
            return keys
        keys.append(key)


def _entry_key(name: str, number: int) -> str:
    return f"{name}/{number:06}"


def _parse_entry(key: str, text: str) -> dict[str, Any]:
    source = f"Entry {key} of the promotion record"
    try:
        fields = json.loads(text)
        refuse_newer_entry(fields["format"], source)
    except (ValueError, KeyError, TypeError):
        raise DamagedRecord(f"{source} cannot be read.") from None
    return fields
