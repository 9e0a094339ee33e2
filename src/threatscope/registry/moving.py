"""Takes a champion from a project's own store to the team's server, so that the gate there has it to beat."""

import tempfile
from pathlib import Path

from threatscope.registry.donors import donor_of
from threatscope.registry.journal import Journal, in_service
from threatscope.registry.runs import parent_run
from threatscope.registry.store import Store
from threatscope.registry.versions import Version, fetch, fetch_bundle, register, resolve


def copy_champion(source: Store, target: Store, name: str) -> Version | None:
    """Only if the source has one, and the target has no record of the model yet."""
    entries, journal = Journal(source, name).entries(), Journal(target, name)
    if in_service(entries) is None or journal.entries():
        return None
    champion, last = resolve(source, name), [entry for entry in entries if entry.action != "refused"][-1]
    copy = _copied(source, target, champion)
    reason = f"In service since {last.when[:19]}, as {champion} of the project's own store. {last.reason or ''}"
    journal.append(
        last.model_copy(
            update={"action": "override", "version": copy.number, "previous": None, "reason": reason.strip()}
        )
    )
    return copy


def _copied(source: Store, target: Store, version: Version) -> Version:
    """With the versions that it started from, which it takes to train it again."""
    if donor := donor_of(source, version):
        _copied(source, target, donor)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = fetch_bundle(source, version).save(Path(scratch) / "bundle")
        card = (fetch(source, version, "provenance", Path(scratch)) / "card.md").read_text(encoding="utf-8")
        run_id = parent_run(target, f"{version} of the project's own store")
        return register(target, version.name, run_id, bundle, Path(scratch), version.tags, card)
