"""Promotion and rollback: the gate on today's test set, then one entry in the record."""

import getpass
import tempfile
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from threatscope.config.params import ModelSettings
from threatscope.data.dataset import Dataset
from threatscope.data.shards import Shards
from threatscope.errors import ThreatscopeError
from threatscope.project.pipeline import stale_stages
from threatscope.registry.journal import Entry, Journal, in_service
from threatscope.registry.store import Store
from threatscope.registry.versions import Version, fetch, fetch_bundle, registered, resolve
from threatscope.release import preconditions
from threatscope.release.gate import Check, Judgement, Rival, judge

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
    judgement = run_gate(store, candidate, champion, settings, dataset)
    checks, verdict, entry = judgement.checks, judgement.verdict, None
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
) -> Judgement:
    """Both models are fetched from the registry and scored now, so that what is judged is what will be served."""
    # Imported here, because a rollback should not wait for the scoring libraries.
    from threatscope.inference.scanner import Scanner
    from threatscope.inference.scoring import evidence_on, latency_on

    project, name = store.project, settings.train.dataset
    stale = [stage for stage in stale_stages(project, f"split@{name}") if "@" in stage or stage.endswith(".dvc")]
    checks = [
        preconditions.validation(
            f"{name} has changed since it was last validated and split. Run `dvc repro`" if stale else None
        )
    ]
    test, original = dataset.part("test"), Shards(project.derived(name, "original"))

    def load(who: str, version: Version) -> Scanner:
        with tempfile.TemporaryDirectory() as scratch:
            seen = pl.read_parquet(fetch(store, version, "provenance", Path(scratch)) / "seen.parquet")
        checks.append(preconditions.unseen(f"the {who}", seen, dataset))
        return Scanner(fetch_bundle(store, version))

    scanner = load("candidate", candidate)
    evidence = evidence_on(scanner, test, original)
    checks += preconditions.budgets_are_current(scanner.bundle.points, settings.package)
    checks += preconditions.as_served(
        scanner.manifest.variant.engine == "cuda" and not getattr(scanner.runtime, "half", False)
    )
    if settings.gate.latency_ms:
        checks.append(preconditions.latency(latency_on(scanner, test, original), settings.gate.latency_ms))
    rival = None
    if champion is not None:
        version = f"{candidate.name}/{champion}"
        try:
            rival = Rival(version, evidence_on(load("champion", resolve(store, version)), test, original))
        except ThreatscopeError as error:  # A verdict, not an error, so that an override can replace such a champion.
            checks.append(Check("comparison with the champion", "inconclusive", str(error)))
    return judge(
        evidence,
        scanner.bundle.points,
        settings.gate,
        champion=rival,
        other_checks=checks,
        resamples=settings.evaluate.resamples,
    )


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
