"""Makes MLflow's registry show what the record says: the alias `champion`, and each version's verdict as tags.

The record decides, and MLflow only mirrors it. A tag of the registered model notes how many entries have been
mirrored, and where the alias was put. That is how an alias that was moved by hand is told from one that only lags, as
after a kill or a restored backup.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from mlflow.entities.model_registry import ModelVersion

from threatscope.release.registry.mlflow_versions import (
    UNJUDGED,
    VERDICT_TAGS,
    list_mlflow_versions,
    list_versions,
    registered_model,
    set_tags,
)
from threatscope.release.registry.names import CHAMPION, Version
from threatscope.release.registry.runs import MOST_TAG_CHARACTERS
from threatscope.release.registry.store import Store
from threatscope.release.version_files import short_hash
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry

MIRRORED_TAG = "threatscope.mirrored"


class _Mirrored(NamedTuple):
    """What MIRRORED_TAG says of the last update."""

    entry_count: int
    alias_number: int | None


class ChampionAlias:
    """A model's alias `champion`, as it was when this object was made. Make it before reading the record.

    `number` is the version that the alias was on, or None if it was not set.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name
        model = registered_model(store, name)
        self.number = int(model.aliases[CHAMPION]) if model and CHAMPION in model.aliases else None
        self._mirrored_tag: str | None = model.tags.get(MIRRORED_TAG) if model else None

    def is_up_to_date(self, entries: Sequence[Entry]) -> bool:
        """Return whether MLflow shows these entries already, so that `update` would do nothing."""
        has_alias = self.number is not None
        has_champion = history.champion(entries) is not None
        if has_alias != has_champion:
            return False
        return not entries or self._mirrored_tag == _format_mirrored_tag(entries, self.number)

    def request_entry(self, entries: Sequence[Entry]) -> Entry | None:
        """Return a `requested` entry, if the alias was moved or removed by hand and the record does not say so yet."""
        mirrored = _parse_mirrored_tag(self._mirrored_tag)
        if self.number == mirrored.alias_number:
            return None
        versions = {version.number: version for version in list_versions(self.store, self.name)}
        if self._is_explained(entries, mirrored, versions):
            return None
        return Entry(
            model=self.name,
            action="requested",
            version=self.number,
            bundle_sha256=versions[self.number].sha256 if self.number else None,
            who="unknown",
            reason=f"The alias was {'moved' if self.number else 'removed'} in MLflow, at some time before this.",
        )

    def update(self, entries: Sequence[Entry]) -> bool:
        """Put the alias on the record's champion, and tag each version. Returns whether the alias has moved.

        If the store lacks the champion's bundle, the alias is removed.
        """
        client = self.store.client
        mlflow_versions = list_mlflow_versions(self.store, self.name)
        if not mlflow_versions:
            return False
        wanted_number = _champion_number(entries, mlflow_versions)
        has_moved = wanted_number != self.number
        if has_moved and wanted_number is None:
            client.delete_registered_model_alias(self.name, CHAMPION)
        elif has_moved:
            client.set_registered_model_alias(self.name, CHAMPION, str(wanted_number))
        for version in mlflow_versions:
            self._update_verdict_tags(version, entries)
        # Last, so that after a kill all of this is done again.
        mirrored_tag = _format_mirrored_tag(entries, wanted_number)
        if mirrored_tag != self._mirrored_tag:
            client.set_registered_model_tag(self.name, MIRRORED_TAG, mirrored_tag)
        return has_moved

    def _is_explained(self, entries: Sequence[Entry], mirrored: _Mirrored, versions: dict[int, Version]) -> bool:
        """Return whether the alias can have left its noted place without a new request, as after a killed update."""
        unmirrored = entries[mirrored.entry_count :]
        causes = [entry for entry in unmirrored if entry.action in (*history.CHANGES, "requested")]
        if champion := history.champion(entries):
            causes.append(champion)
        if self.number is None:
            # Deleting a version deletes its aliases, and that asks for nothing.
            was_version_deleted = mirrored.alias_number not in versions
            return was_version_deleted or any(entry.version is None for entry in causes)
        aliased = versions.get(self.number)
        return aliased is None or any(_is_about(entry, aliased) for entry in causes)

    def _update_verdict_tags(self, version: ModelVersion, entries: Sequence[Entry]) -> None:
        wanted = _verdict_tags(entries, version.tags.get("bundle_sha256"))
        set_tags(self.store, self.name, int(version.version), version.tags, wanted)
        for key in VERDICT_TAGS:
            if key in version.tags and key not in wanted:  # The UI has copied it from another model, with the version.
                self.store.client.delete_model_version_tag(self.name, str(version.version), key)


def _champion_number(entries: Sequence[Entry], mlflow_versions: Sequence[ModelVersion]) -> int | None:
    """Return the store's first number for the champion's bundle, which may differ from the record's number."""
    champion = history.champion(entries)
    if champion is None:
        return None
    for version in mlflow_versions:
        if version.tags.get("bundle_sha256") == champion.bundle_sha256:
            return int(version.version)
    return None


def _verdict_tags(entries: Sequence[Entry], sha256: str | None) -> dict[str, str]:
    """Return the tags that tell a version's page its state of service and its verdict: by whom, when and why."""
    tags = UNJUDGED | {"service": history.service_state(entries, sha256)}
    entry = history.last_verdict(entries, sha256)
    if entry is None:
        return tags
    why = [f"Blocked by {blocker}" for blocker in entry.blocked_by]
    if entry.action != "refused":
        why.insert(0, entry.reason or "No reason was given.")
    elif entry.reason:
        why.append(f"It was put forward with the reason: {entry.reason}")
    return tags | {
        "verdict": f"{entry.verdict}, overridden" if entry.action == "override" else str(entry.verdict),
        "verdict_by": entry.who,
        "verdict_at": f"{datetime.fromisoformat(entry.when):%Y-%m-%d %H:%M:%S} UTC",
        "verdict_why": " | ".join(why)[:MOST_TAG_CHARACTERS],
    }


def _format_mirrored_tag(entries: Sequence[Entry], alias_number: int | None) -> str:
    """Return the count of entries, the last one's short hash, and the alias's version or 0, as three words."""
    last_hash = short_hash(entries[-1].sha256) if entries else "none"
    return f"{len(entries)} {last_hash} {alias_number or 0}"


def _parse_mirrored_tag(tag: str | None) -> _Mirrored:
    try:
        entry_count, _, alias_number = (tag or "").split()
        return _Mirrored(int(entry_count), int(alias_number) or None)
    except ValueError:  # Nothing was mirrored yet, or someone has edited the tag.
        return _Mirrored(0, None)


def _is_about(entry: Entry, version: Version) -> bool:
    """Compare by the bundle's hash; or by number, for a version that threatscope did not register."""
    if version.sha256 is None:
        return entry.version == version.number
    return entry.bundle_sha256 == version.sha256
