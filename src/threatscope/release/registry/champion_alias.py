"""What MLflow's registry shows of the record: the alias `champion`, and each version's verdict.

A tag of the registered model notes how far the record has been mirrored, and where the alias was put. That is how an
alias that was moved by hand is told from one that only lags, as after a kill or a restored backup.
"""

from collections.abc import Sequence

from threatscope.release.audit_log import history
from threatscope.release.audit_log.entries import Entry
from threatscope.release.registry.mlflow_versions import (
    UNJUDGED,
    VERDICT_TAGS,
    list_versions,
    registered_model,
    set_tags,
    stored_versions,
)
from threatscope.release.registry.names import CHAMPION, Version
from threatscope.release.registry.runs import MOST_TAG_CHARACTERS
from threatscope.release.registry.store import Store

MIRRORED_TAG = "threatscope.mirrored"


class ChampionAlias:
    """The registered model as it was when this object was made. Make it before reading the record."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        model = registered_model(store, name)
        self.alias = int(model.aliases[CHAMPION]) if model and CHAMPION in model.aliases else None
        self._note: str | None = model.tags.get(MIRRORED_TAG) if model else None

    def shows(self, entries: Sequence[Entry]) -> bool:
        """Whether there is nothing to do."""
        if (self.alias is None) != (history.champion(entries) is None):
            return False
        return not entries or self._note == _note(entries, self.alias)

    def request(self, entries: Sequence[Entry]) -> Entry | None:
        """An entry for the alias, if someone has moved or removed it by hand and the record does not say so yet."""
        count, noted_alias = self._parsed_note()
        if self.alias == noted_alias:
            return None
        known = {version.number: version for version in list_versions(self.store, self.name)}
        champion = history.champion(entries)
        unmirrored = [entry for entry in entries[count:] if entry.action in (*history.CHANGES, "requested")]
        if champion:
            unmirrored.append(champion)
        if self.alias is None:
            # Deleting a version deletes its aliases, and that asks for nothing.
            explained = noted_alias not in known or any(entry.version is None for entry in unmirrored)
        else:
            explained = self.alias not in known or any(_is_about(entry, known[self.alias]) for entry in unmirrored)
        if explained:
            return None
        return Entry(
            model=self.name,
            action="requested",
            version=self.alias,
            bundle_sha256=known[self.alias].sha256 if self.alias else None,
            who="unknown",
            reason=f"The alias was {'moved' if self.alias else 'removed'} in MLflow, at some time before this.",
        )

    def update(self, entries: Sequence[Entry]) -> bool:
        """Tag the versions, and set the alias or, lacking the champion, remove it. Returns whether it moved."""
        client, champion = self.store.client, history.champion(entries)
        if not (stored := stored_versions(self.store, self.name)):
            return False
        holders = [
            int(version.version)
            for version in stored
            if champion and version.tags.get("bundle_sha256") == champion.bundle_sha256
        ]
        alias = holders[0] if holders else None
        if alias is None and self.alias is not None:
            client.delete_registered_model_alias(self.name, CHAMPION)
        elif alias != self.alias:
            client.set_registered_model_alias(self.name, CHAMPION, str(alias))
        for version in stored:
            wanted = verdict_tags(entries, version.tags.get("bundle_sha256"))
            set_tags(self.store, self.name, int(version.version), version.tags, wanted)
            for key in (key for key in VERDICT_TAGS if key in version.tags and key not in wanted):
                client.delete_model_version_tag(self.name, str(version.version), key)  # Copied from another model.
        if self._note != _note(entries, alias):
            client.set_registered_model_tag(self.name, MIRRORED_TAG, _note(entries, alias))
        return alias != self.alias

    def _parsed_note(self) -> tuple[int, int | None]:
        """How many entries were mirrored, and where the alias was put."""
        try:
            count, _, alias = (self._note or "").split()
            return int(count), int(alias) or None
        except ValueError:  # Nothing was mirrored yet, or someone has edited the tag.
            return 0, None


def verdict_tags(entries: Sequence[Entry], sha256: str | None) -> dict[str, str]:
    """The tags that tell a version's page its verdict, who asked for it, when and why."""
    tags = UNJUDGED | {"service": history.service_state(entries, sha256)}
    if entry := history.last_verdict(entries, sha256):
        why = [f"Blocked by {blocker}" for blocker in entry.blocked_by]
        if entry.action != "refused":
            why.insert(0, entry.reason or "No reason was given.")
        elif entry.reason:
            why.append(f"It was put forward with the reason: {entry.reason}")
        tags |= {
            "verdict": f"{entry.verdict}, overridden" if entry.action == "override" else str(entry.verdict),
            "verdict_by": entry.who,
            "verdict_at": f"{entry.when[:19].replace('T', ' ')} UTC",
            "verdict_why": " | ".join(why)[:MOST_TAG_CHARACTERS],
        }
    return tags


def _note(entries: Sequence[Entry], alias: int | None) -> str:
    return f"{len(entries)} {entries[-1].sha256[:12] if entries else 'none'} {alias or 0}"


def _is_about(entry: Entry, version: Version) -> bool:
    if version.sha256 is None:
        return entry.version == version.number
    return entry.bundle_sha256 == version.sha256
