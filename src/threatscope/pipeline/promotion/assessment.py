"""Gathers the gate's evidence: the candidate and the champions, each fetched by its hash and scored today."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from threatscope.config.params import ModelSettings
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.splitting.ledger import read_ledger
from threatscope.datasets.splitting.seen_images import ledger_of_version, read_seen
from threatscope.datasets.storage import Shards
from threatscope.evaluation.metrics import Metrics, compute_metrics
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.scoring import evaluate_model, measure_latency
from threatscope.pipeline.dvc import stale_stages
from threatscope.pipeline.promotion.smoke_test import DoesNotRun, load_and_smoke_test
from threatscope.release.audit_log import history
from threatscope.release.audit_log.entries import Entry
from threatscope.release.gate import preconditions
from threatscope.release.gate.gate import Champion, overall_verdict, run_gate
from threatscope.release.gate.report import bundle_report
from threatscope.release.gate.report_intervals import with_gate_bounds
from threatscope.release.gate.result import Check, GateResult, Result
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import Version
from threatscope.release.version_files import PROVENANCE
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.detector import Detector

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scored:
    """The candidate on the test set."""

    bundle: Bundle
    evaluation: EvaluationResult
    figures: Metrics


class Assessment:
    """One candidate before the gate. `scored` is None if the candidate cannot be loaded, or cannot be scored."""

    def __init__(
        self, catalogue: ModelVersions, candidate: Version, entries: Sequence[Entry], settings: ModelSettings
    ) -> None:
        self.versions, self.candidate, self.settings = catalogue, candidate, settings
        project, name = catalogue.project, settings.train.dataset
        self.dataset = Dataset.load(project.derived(name, "split"))
        self.test, self.original = self.dataset.in_split("test"), Shards(project.derived(name, "original"))
        self.test_sha256 = self.test.digest()
        self.is_loadable = False
        self.scored: Scored | None = None
        self.judgement = self._judge(entries)

    def report(self, with_pixels: bool) -> str | None:
        """The candidate's report, with the verdict in it."""
        if self.scored is None:
            return None
        return bundle_report(
            str(self.candidate),
            self.scored.bundle,
            self.settings.train.dataset,
            self.scored.evaluation,
            self.scored.figures,
            judgement=self.judgement,
            pixels_of=self.original.pixels if with_pixels else None,
            blur=self.settings.evaluate.blur,
        )

    def _judge(self, entries: Sequence[Entry]) -> GateResult:
        settings, uses = self.settings, history.uses_of_test_set(entries)
        try:
            scanner = load_and_smoke_test(self.versions, self.candidate)
            self.versions.files(self.candidate)  # Without its provenance, it cannot be kept as a champion.
            self.is_loadable = True
            unseen = self._unseen("the candidate", self.candidate)
            evaluation = evaluate_model(scanner, self.test, self.original)
        except ThreatscopeError as error:  # A verdict, not an error, so that a request for such a version is answered.
            name = "the candidate can be scored" if self.is_loadable else "the candidate can be loaded"
            # A missing or damaged file says nothing about the model.
            result: Result = "fail" if isinstance(error, DoesNotRun) else "inconclusive"
            checks = [Check(name, result, " ".join(str(error).split()))]
            return GateResult(
                verdict=overall_verdict(checks),
                checks=checks,
                criteria=settings.gate.model_dump(mode="json"),
                test_set={
                    "images": len(self.test.images),
                    "threats": len(self.test.threat_boxes),
                    "synthetic": self.test.info.synthetic,
                },
                test_set_uses=uses,
                notes=["Nothing was scored, so this does not count as a use of the test set."],
            )
        points = scanner.bundle.operating_points
        figures = with_gate_bounds(
            compute_metrics(evaluation, points, settings.evaluate), evaluation, settings.evaluate.resamples
        )
        self.scored = Scored(scanner.bundle, evaluation, figures)
        checks = [self._validation(), unseen, *self._as_packaged(scanner)]

        champion, earlier = None, []
        for place, entry in enumerate(history.champions_to_compare(entries, self.candidate.sha256)):
            version = Version.from_entry(entry)
            who = f"the earlier champion {version}" if place else "the champion"
            logger.info(f"Scoring {version}, to compare {self.candidate} with it.")
            try:
                checks.append(self._unseen(who, version))
                rival_scanner = load_and_smoke_test(self.versions, version, as_served=False)
                rival = Champion(str(version), evaluate_model(rival_scanner, self.test, self.original))
            except ThreatscopeError as error:  # A verdict, so that an override can replace such a champion.
                checks.append(Check(f"comparison with {who}", "inconclusive", " ".join(str(error).split())))
                continue
            if place:
                earlier.append(rival)
            else:
                champion = rival
        withdrawals = history.withdrawals(entries, self.candidate.sha256)
        return run_gate(
            evaluation,
            points,
            settings.gate,
            champion=champion,
            earlier=earlier,
            budgets=scanner.manifest.package,
            other_checks=checks,
            other_notes=[history.describe_withdrawal(str(self.candidate), entry) for entry in withdrawals],
            test_set_uses=uses,
            resamples=settings.evaluate.resamples,
        )

    def _validation(self) -> Check:
        name = self.settings.train.dataset
        stale = stale_stages(self.versions.project, f"split@{name}")
        has_changed = any("@" in stage or stage.endswith(".dvc") for stage in stale)
        problem = f"{name} has changed since it was last validated and split. Run `dvc repro`"
        return preconditions.check_data_validation(problem if has_changed else None)

    def _unseen(self, who: str, version: Version) -> Check:
        provenance = self.versions.files(version) / PROVENANCE
        ledger_now = read_ledger(self.versions.project.ledger(self.settings.train.dataset))
        # A doubt counts only against the candidate: a champion that has seen test images is just harder to beat.
        ledger_then = ledger_of_version(provenance) if version is self.candidate else None
        return preconditions.check_no_leak(
            who, read_seen(provenance / "seen.parquet"), self.dataset, ledger_now, ledger_then
        )

    def _as_packaged(self, scanner: Detector) -> list[Check]:
        """The checks on the candidate's budgets, its device and its speed."""
        checks = preconditions.check_budgets_are_current(scanner.bundle.operating_points, self.settings.package)
        lacks_gpu = scanner.manifest.variant.engine == "cuda" and not getattr(scanner.runner, "half", False)
        checks += preconditions.check_device(lacks_gpu)
        if budget := self.settings.gate.latency_ms:
            checks.append(preconditions.check_latency(measure_latency(scanner, self.test, self.original), budget))
        return checks
