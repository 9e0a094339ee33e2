"""Prepares the gate's inputs: fetches the candidate and the champions by hash, and scores them on today's test set."""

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
from threatscope.evaluation.user_metrics import measure_user_metrics, user_metric_figures
from threatscope.pipeline.dvc import stale_stages
from threatscope.pipeline.promotion.smoke_test import load_and_smoke_test
from threatscope.release.gate import preconditions
from threatscope.release.gate.gate import Champion, overall_verdict, run_gate
from threatscope.release.gate.report import bundle_report
from threatscope.release.gate.report_intervals import with_gate_bounds
from threatscope.release.gate.result import Check, GateResult, Result
from threatscope.release.promotion import JudgedCandidate
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import Version
from threatscope.release.version_files import PROVENANCE, SEEN_FILE
from threatscope.runtime.backends.known import is_available
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.detector import Detector
from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry
from threatscope.runtime.smoke_test import DoesNotRun

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredCandidate:
    """The candidate's results on the test set."""

    bundle: Bundle
    evaluation: EvaluationResult
    figures: Metrics


class Assessment:
    """Scores a candidate and the champions on today's test set, and runs the gate. All of that happens on construction.

    `entries` is the model's record. Afterwards `gate_result` has the verdict, and `scored` the candidate's results. A
    version that cannot be loaded or scored gives a verdict and no error, and then `scored` is None.
    """

    def __init__(
        self, versions: ModelVersions, candidate: Version, entries: Sequence[Entry], settings: ModelSettings
    ) -> None:
        self.candidate = candidate
        self._versions = versions
        self._entries = entries
        self._settings = settings
        self._project = versions.project
        self._dataset_name = settings.train.dataset
        self._dataset = Dataset.load(self._project.derived(self._dataset_name, "split"))
        self._test_set = self._dataset.in_split("test")
        self._images = Shards(self._project.derived(self._dataset_name, "original"))
        self._is_loadable = False
        self.scored: ScoredCandidate | None = None
        self.gate_result = self._judge()

    def judged_candidate(self) -> JudgedCandidate:
        """Return what the record needs of this assessment."""
        if self.scored is None:
            return JudgedCandidate(self.candidate, self.gate_result, self._is_loadable)
        return JudgedCandidate(
            self.candidate, self.gate_result, self._is_loadable, self.scored.figures, self._test_set.digest()
        )

    def report(self, with_pixels: bool) -> str | None:
        """Return the candidate's HTML report with the verdict in it, or None if it could not be scored."""
        if self.scored is None:
            return None
        return bundle_report(
            str(self.candidate),
            self.scored.bundle,
            self._dataset_name,
            self.scored.evaluation,
            self.scored.figures,
            judgement=self.gate_result,
            pixels_of=self._images.pixels if with_pixels else None,
            blur=self._settings.evaluate.blur,
        )

    def _judge(self) -> GateResult:
        """Score the candidate and the champions on today's test set, and run the gate on those scores."""
        settings = self._settings
        try:
            detector = load_and_smoke_test(self._versions, self.candidate)
            self._versions.files(self.candidate)  # Without its provenance, it cannot be kept as a champion.
            self._is_loadable = True
            leak_check = self._check_no_leak("the candidate", self.candidate)
            evaluation = evaluate_model(detector, self._test_set, self._images)
        except ThreatscopeError as error:  # A verdict, not an error, so that a request for such a version is answered.
            return self._result_without_scores(error)

        points = detector.bundle.operating_points
        figures = compute_metrics(evaluation, points, settings.evaluate)
        figures = with_gate_bounds(figures, evaluation, settings.evaluate.resamples)
        user_metrics = measure_user_metrics(evaluation, settings.evaluate)
        figures |= user_metric_figures(user_metrics)
        self.scored = ScoredCandidate(detector.bundle, evaluation, figures)

        checks = [self._check_data_validation(), leak_check, *self._check_packaging(detector)]
        champion, earlier_champions, champion_checks = self._score_champions()
        withdrawals = history.withdrawals(self._entries, self.candidate.sha256)
        return run_gate(
            evaluation,
            points,
            settings.gate,
            champion=champion,
            earlier=earlier_champions,
            budgets=detector.manifest.package,
            user_metrics=user_metrics,
            other_checks=checks + champion_checks,
            other_notes=[history.describe_withdrawal(str(self.candidate), entry) for entry in withdrawals],
            test_set_uses=history.uses_of_test_set(self._entries),
            resamples=settings.evaluate.resamples,
        )

    def _result_without_scores(self, error: ThreatscopeError) -> GateResult:
        """Return the verdict on a candidate that `error` has kept from being loaded or scored."""
        name = "the candidate can be scored" if self._is_loadable else "the candidate can be loaded"
        # A missing or damaged file says nothing about the model.
        result: Result = "fail" if isinstance(error, DoesNotRun) else "inconclusive"
        checks = [Check(name, result, _on_one_line(error))]
        return GateResult(
            verdict=overall_verdict(checks),
            checks=checks,
            criteria=self._settings.gate.model_dump(mode="json"),
            test_set={
                "images": len(self._test_set.images),
                "threats": len(self._test_set.threat_boxes),
                "synthetic": self._test_set.info.synthetic,
            },
            test_set_uses=history.uses_of_test_set(self._entries),
            notes=["Nothing was scored, so this does not count as a use of the test set."],
        )

    def _score_champions(self) -> tuple[Champion | None, list[Champion], list[Check]]:
        """Return the champion's results, the earlier champions' (newest first), and the checks on all of them.

        A champion that cannot be scored is left out, with an inconclusive check, so that an override can replace it.
        """
        current = None
        earlier = []
        checks = []
        for index, entry in enumerate(history.champions_to_compare(self._entries, self.candidate.sha256)):
            version = Version.from_entry(entry)
            is_current = index == 0
            description = "the champion" if is_current else f"the earlier champion {version}"
            logger.info(f"Scoring {version}, to compare {self.candidate} with it.")
            try:
                checks.append(self._check_no_leak(description, version))
                detector = load_and_smoke_test(self._versions, version, as_served=False)
                champion = Champion(str(version), evaluate_model(detector, self._test_set, self._images))
            except ThreatscopeError as error:
                checks.append(Check(f"comparison with {description}", "inconclusive", _on_one_line(error)))
                continue
            if is_current:
                current = champion
            else:
                earlier.append(champion)
        return current, earlier, checks

    def _check_data_validation(self) -> Check:
        """Ask DVC whether the test set still comes from today's raw data, through today's validation."""
        stale = stale_stages(self._project, f"split@{self._dataset_name}")
        # The raw data is NAME.dvc, and a dataset's stages are STAGE@NAME. `prepare` alone changes no data.
        has_changed = any("@" in stage or stage.endswith(".dvc") for stage in stale)
        problem = f"{self._dataset_name} has changed since it was last validated and split. Run `dvc repro`"
        return preconditions.check_data_validation(problem if has_changed else None)

    def _check_no_leak(self, description: str, version: Version) -> Check:
        """Check that `version` was not trained or tuned on any of today's test images."""
        provenance = self._versions.files(version) / PROVENANCE
        seen = read_seen(provenance / SEEN_FILE)
        ledger_now = read_ledger(self._project.ledger(self._dataset_name))
        # A doubt counts only against the candidate: a champion that has seen test images is just harder to beat.
        is_candidate = version is self.candidate
        ledger_then = ledger_of_version(provenance) if is_candidate else None
        return preconditions.check_no_leak(
            description, seen, self._dataset, ledger_now, ledger_then, is_candidate=is_candidate
        )

    def _check_packaging(self, detector: Detector) -> list[Check]:
        """Return the checks on the candidate's false-alarm budgets, its device and its speed."""
        checks = preconditions.check_budgets_are_current(detector.bundle.operating_points, self._settings.package)
        lacks_gpu = not is_available(detector.manifest.variant.target)
        checks += preconditions.check_device(lacks_gpu)
        if budget_ms := self._settings.gate.latency_ms:
            latency_ms = measure_latency(detector, self._test_set, self._images)
            checks.append(preconditions.check_latency(latency_ms, budget_ms))
        return checks


def _on_one_line(error: Exception) -> str:
    return " ".join(str(error).split())
