"""Reads the record of format 1, in which each entry was a parameter of a run and the alias had the last word.

The result depends on the store alone. So every machine arrives at the same chain, whether or not it may write it.
"""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from threatscope.release.audit_log import history
from threatscope.release.audit_log.entries import FORMAT, DamagedRecord, Entry, refuse_newer_entry
from threatscope.release.registry.mlflow_versions import aliases, stored_versions, version_of
from threatscope.release.registry.names import CHAMPION
from threatscope.release.registry.store import Store

# As a format 1 entry, this makes an older threatscope ask to be upgraded before it moves the alias.
END_MARK = json.dumps({"format": FORMAT})


def converted(store: Store, name: str, params: Mapping[str, str]) -> list[Entry]:
    """The entries of `name` among a run's `params`, as a chain. A champion that only the alias names is entered."""
    stored = {int(version.version): version for version in stored_versions(store, name)}
    known = {number: version_of(version) for number, version in stored.items()}
    alias = aliases(store, name).get(CHAMPION)
    chain: list[Entry] = []

    def add(fields: dict[str, Any]) -> None:
        if version := known.get(fields["version"]):
            if fields["action"] == "moved":  # Such entries named no bundle.
                fields |= {key: version.tags.get(key) for key in ("bundle_sha256", "data_sha256", "commit")}
            if fields["bundle_sha256"] == version.sha256:
                fields["tags"] = dict(version.tags)
        chain.append(Entry.parse(fields | {"model": name}, f"The record of {name}").following(chain))

    for key in old_keys(name, params):
        fields = _decoded(key, params[key])
        closed = "done" if fields["action"] in ("refused", "moved") else params.get(f"{key}.closed")
        # An entry that was left open counted if, and only if, its alias had moved.
        if closed == "done" or (closed is None and fields["version"] == alias):
            add(fields)

    champion = history.champion(chain)
    aliased = known[alias].sha256 if alias in known else None
    # Format 1 set no such tag. So this store has been migrated and has lost its record, and its alias proves nothing.
    was_migrated = any("verdict" in version.tags for version in stored.values())
    if not was_migrated and aliased != (champion.bundle_sha256 if champion else None):
        times = [datetime.fromisoformat(entry.when) for entry in chain[-1:]]
        if alias in stored:
            times.append(datetime.fromtimestamp(stored[alias].creation_timestamp / 1000, UTC))
        add(
            {
                "format": 1,
                "action": "moved",
                "version": alias,
                "previous": champion and champion.version,
                "when": max(times).isoformat(timespec="microseconds"),
                "who": "unknown",
                "reason": "The alias was moved outside threatscope, at some time after this.",
            }
        )
    return chain


def old_keys(name: str, params: Mapping[str, str]) -> list[str]:
    """The keys of a model's format 1 entries, in order."""
    keys: list[str] = []
    while params.get(key := old_key(name, len(keys) + 1), END_MARK) != END_MARK:
        keys.append(key)
    return keys


def old_key(name: str, number: int) -> str:
    return f"{name}/{number:06}"


def _decoded(key: str, text: str) -> dict[str, Any]:
    source = f"Entry {key} of the promotion record"
    try:
        fields = json.loads(text)
        refuse_newer_entry(fields["format"], source)
    except (ValueError, KeyError, TypeError):
        raise DamagedRecord(f"{source} cannot be read.") from None
    return fields
