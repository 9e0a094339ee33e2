"""Promotion and rollback: the gate on today's test set, then one entry in the record."""

import getpass
import tempfile
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from threatscope.config.params import ModelSettings
from threatscope.data.dataset import Dataset
from threatscope.data.ledger import read_ledger
from threatscope.data.seen import ledger_of_version, read_seen
from threatscope.data.shards import Shards
from threatscope.errors import ThreatscopeError
from threatscope.evaluation import gate
from threatscope.evaluation.comparison import Comparison
from threatscope.evaluation.gate import Check
from threatscope.project.pipeline import stale_stages
from threatscope.registry.journal import Entry, Journal, in_service
from threatscope.registry.store import Store
from threatscope.registry.versions import Version, fetch, fetch_bundle, registered, resolve

MOST_BLOCKERS = 8


@dataclass(frozen=True)
class Promotion:
    candidate: Version
    champion: int | None
    checks: list[Check]
    entry: Entry | None  # None if nothing was recorded: a dry run, or the candidate is the champion already.
    synthetic: bool = False


def promote(
    store: Store,
    candidate: Version,
    settings: ModelSettings,
    reason: str | None,
    override: bool = False,
    dry_run: bool = False,
) -> Promotion:
    journal = Journal(store, candidate.name)
    champion = in_service(journal.entries())
    if champion == candidate.number:
        return Promotion(candidate, champion, [], None)
    dataset = Dataset.load(store.project.derived(settings.train.dataset, "split"))
    checks = run_gate(store, candidate, champion, settings, dataset)
    verdict, entry = gate.verdict(checks), None
    if not dry_run:
        blockers = [
            f"{check.name}: {check.reason}"[:300] for check in checks if check.result in ("fail", "inconclusive")
        ]
        judged = {
            "verdict": verdict,
            "blocked_by": blockers[:MOST_BLOCKERS],
            "test_sha256": dataset.part("test").digest(),
        }
        action = "promote" if verdict == "pass" else "override" if override else "refused"
        entry = journal.append(_entry(store, candidate, champion, reason, action=action, **judged))
    return Promotion(candidate, champion, checks, entry, dataset.about.synthetic)


def run_gate(
    store: Store, candidate: Version, champion: int | None, settings: ModelSettings, dataset: Dataset
) -> list[Check]:
    """Both models are fetched from the registry and scored now, so that what is judged is what will be served."""
    # Imported here, because a rollback should not wait for the scoring libraries.
    from threatscope.inference.scanner import Scanner
    from threatscope.inference.scoring import evidence_on, latency_on

    project, name = store.project, settings.train.dataset
    stale = [stage for stage in stale_stages(project, f"split@{name}") if "@" in stage or stage.endswith(".dvc")]
    checks = [
        gate.validation(f"{name} has changed since it was last validated and split. Run `dvc repro`" if stale else None)
    ]
    test, original = dataset.part("test"), Shards(project.derived(name, "original"))

    def load(who: str, version: Version) -> Scanner:
        with tempfile.TemporaryDirectory() as scratch:
            provenance = fetch(store, version, "provenance", Path(scratch))
            seen = read_seen(provenance / "seen.parquet")
            # A doubt counts only against the candidate: a champion that has seen test images is just harder to beat.
            ledger_then = ledger_of_version(provenance) if version is candidate else None
        checks.append(gate.unseen(f"the {who}", seen, dataset, read_ledger(project.ledger(name)), ledger_then))
        return Scanner(fetch_bundle(store, version))

    scanner = load("candidate", candidate)
    evidence = evidence_on(scanner, test, original)
    checks += gate.floors(evidence, scanner.bundle.points["alarm"], settings.gate)
    checks.append(gate.budget_is_current(scanner.bundle.points["alarm"], settings.package.alarm))
    checks += gate.as_served(scanner.manifest.variant.engine == "cuda" and not getattr(scanner.runtime, "half", False))
    if settings.gate.latency_ms:
        checks.append(gate.latency(latency_on(scanner, test, original), settings.gate.latency_ms))
    if champion is None:
        return checks
    try:
        rival = evidence_on(load("champion", resolve(store, f"{candidate.name}/{champion}")), test, original)
    except ThreatscopeError as error:  # A verdict, not an error, so that an override can replace such a champion.
        return [*checks, Check("comparison with the champion", "inconclusive", str(error))]
    checks += gate.against_champion(Comparison.of(rival, evidence, settings.evaluate.resamples), settings.gate)
    return checks


def rollback(store: Store, name: str, reason: str | None) -> Entry:
    """Back to the champion before this one. Each rollback goes one further back; none undoes another."""
    journal, known = Journal(store, name), registered(store, name)
    served: list[int | None] = []  # The way back, with the champion last.
    for entry in journal.entries():
        if entry.action == "rollback":
            served = served[: max(place for place, version in enumerate(served[:-1]) if version == entry.version) + 1]
        elif entry.action != "refused":
            served.append(entry.version)
    earlier = [known[version] for version in served if version in known and version != served[-1]]
    if not earlier:
        raise ThreatscopeError(
            f"{name} has no earlier champion to go back to. `threatscope history {name}` shows its record."
        )
    return journal.append(_entry(store, earlier[-1], served[-1], reason, action="rollback"))


def in_force(entries: list[Entry], start: datetime, end: datetime) -> list[Entry]:
    """The entries whose versions were in service at some time from `start` to `end`."""
    changes = [entry for entry in entries if entry.action != "refused" and datetime.fromisoformat(entry.when) <= end]
    earlier = sum(datetime.fromisoformat(entry.when) <= start for entry in changes)
    return changes[max(earlier - 1, 0) :]


def doubted_by(entries: list[Entry], end: datetime) -> Entry | None:
    """The next change after `end`, if it was made by hand: it is dated when it was noticed, and may be older."""
    later = [entry for entry in entries if entry.action != "refused" and datetime.fromisoformat(entry.when) > end]
    return later[0] if later and later[0].action == "moved" else None


def _entry(store: Store, version: Version, previous: int | None, reason: str | None, **more: Any) -> Entry:
    facts: dict[str, Any] = {key: version.tags.get(key) for key in ("bundle_sha256", "data_sha256", "commit")}
    who = store.project.git("config", "user.email") or getpass.getuser()
    return Entry(version=version.number, previous=previous, who=who, reason=reason, **facts, **more)
