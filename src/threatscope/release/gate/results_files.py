"""The `gate` command: runs the gate on COCO results files. It needs no project and no registry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from threatscope.config.package import Budget
from threatscope.core.decision import DecisionRule
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import MODEL_LABELLED, Dataset
from threatscope.evaluation.ground_truth import GroundTruth
from threatscope.evaluation.metrics import compute_metrics
from threatscope.evaluation.model_report import model_report
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.results_file import read_complete_results
from threatscope.evaluation.user_metrics import measure_user_metrics, user_metric_figures
from threatscope.release.gate.champion_thresholds import fair_threshold
from threatscope.release.gate.criteria import Criteria
from threatscope.release.gate.gate import Champion, run_gate
from threatscope.release.gate.report import verdict_sections
from threatscope.release.gate.report_intervals import with_gate_bounds
from threatscope.release.gate.result import Check, GateResult


@dataclass(frozen=True)
class ResultsFile:
    """One model's results file, and the score thresholds at which that model is served."""

    path: Path
    alarm: float
    review: float
    assumed: tuple[str, ...] = ()  # The decisions whose thresholds were not given, and are the candidate's.

    def describe(self, role: str) -> str:
        """Return a note on the thresholds that were used. `role` is a word such as `candidate`."""
        note = f"The {role} {self.path} was scored with alarm at {self.alarm:g} and review at {self.review:g}."
        if self.assumed:
            note += f" For {' and '.join(self.assumed)}, its own threshold was not given, so it has the candidate's."
        return note


class ResultsGate:
    """Runs the gate on one candidate's results file. `judgement` holds the result.

    `test` is the part of `truth` to judge on. `champions` has the current one first, and is empty for a first model.
    """

    def __init__(
        self,
        truth: GroundTruth,
        test: Dataset,
        candidate: ResultsFile,
        champions: Sequence[ResultsFile],
        criteria: Criteria,
    ) -> None:
        _refuse_model_labels(test)
        self.truth = truth
        self.test = test
        self.criteria = criteria
        self.candidate = candidate
        self.evaluation = self._evaluate(candidate)
        self.points = {decision: self._operating_point(decision) for decision in ("alarm", "review")}
        self.user_metrics = measure_user_metrics(self.evaluation, criteria.evaluate)
        self.judgement = self._judge(champions)

    def report(self) -> str:
        """Return the candidate's HTML report, with the verdict and without pictures."""
        metrics = compute_metrics(self.evaluation, self.points, self.criteria.evaluate)
        metrics = with_gate_bounds(metrics, self.evaluation, self.criteria.evaluate.resamples)
        metrics |= user_metric_figures(self.user_metrics)
        facts = {"Results": str(self.candidate.path), "Test set": self.test.info.shown_as}
        verdict = verdict_sections(self.judgement)
        return model_report(self.candidate.path.name, self.evaluation, metrics, facts, None, verdict=verdict)

    def _judge(self, champion_files: Sequence[ResultsFile]) -> GateResult:
        champions = _with_distinct_names([self._evaluate_champion(file) for file in champion_files])
        checks: list[Check] = []
        notes = [self.candidate.describe("candidate")]
        for index, (file, champion) in enumerate(zip(champion_files, champions, strict=True)):
            is_current = index == 0
            checks += self._check_at_fair_thresholds(file, champion, "--champion" if is_current else "--earlier")
            notes.append(file.describe("champion" if is_current else "earlier champion"))
        return self._run_gate(champions, checks, notes)

    def _run_gate(
        self, champions: Sequence[Champion], checks: Sequence[Check] = (), notes: Sequence[str] = ()
    ) -> GateResult:
        return run_gate(
            self.evaluation,
            self.points,
            self.criteria.gate,
            champion=champions[0] if champions else None,
            earlier=champions[1:],
            budgets=self.criteria.package,
            user_metrics=self.user_metrics,
            other_checks=checks,
            other_notes=notes,
            resamples=self.criteria.evaluate.resamples,
        )

    def _check_at_fair_thresholds(self, file: ResultsFile, champion: Champion, option: str) -> Iterator[Check]:
        """If the candidate's thresholds understate a champion, check the margins against it at its best ones too.

        `option` is the command-line option that named the champion, for the advice in the reason.
        """
        fair_thresholds = {}
        for decision in file.assumed:
            threshold = fair_threshold(self.evaluation, champion.evaluation, self.points[decision], self.criteria.gate)
            if threshold is not None:
                fair_thresholds[decision] = threshold
        if not fair_thresholds:
            return
        alarm = fair_thresholds.get("alarm", file.alarm)
        review = min(alarm, fair_thresholds.get("review", file.review))
        tuned_champion = self._evaluate_champion(replace(file, alarm=alarm, review=review))

        # The checks on margins are those that a champion adds.
        other_checks = {check.name for check in self._run_gate([]).checks}
        checks = self._run_gate([tuned_champion]).checks
        broken = [check for check in checks if check.blocks and check.name not in other_checks]

        name = f"comparison with {file.path} at its best thresholds"
        finding = (
            "its scores seem to be on another scale. "
            f"With alarm at {alarm:g} and review at {review:g}, its best within the budgets"
        )
        if broken:
            advice = f"Give its own thresholds with {option}-alarm and {option}-review"
            yield Check(name, "inconclusive", f"{finding}, {broken[0].name} goes {broken[0].reason}. {advice}")
        else:
            yield Check(name, "pass", f"{finding}, the margins hold")

    def _evaluate(self, file: ResultsFile) -> EvaluationResult:
        rule = DecisionRule.shared(self.test.info.threats, file.alarm, file.review)
        return EvaluationResult(self.test, read_complete_results(file.path, self.truth, self.test), rule)

    def _evaluate_champion(self, file: ResultsFile) -> Champion:
        evaluation = self._evaluate(file)
        if not evaluation.review.threats.any():  # Any candidate would beat it.
            raise ThreatscopeError(
                f"{file.path} catches no threat at {file.review:g}, so it cannot stand for a champion. "
                "Check that it is of these images and its thresholds are right, or leave it out."
            )
        return Champion(str(file.path), evaluation)

    def _operating_point(self, decision: str) -> OperatingPoint:
        """Return the candidate's thresholds with their budget, which is in false boxes if there are no clean images."""
        budget: Budget = getattr(self.criteria.package, decision)
        threats = self.test.info.threats
        if unknown := [name for name in budget.pfa_by_class if name not in threats]:
            raise ThreatscopeError(
                f"package.{decision}.pfa_by_class has {format_list(unknown)}, but the threat classes are "
                f"{format_list(threats, 30)}. Correct the name, or remove it."
            )
        thresholds = dict(getattr(self.evaluation.rule, decision))
        if not self.evaluation.matches.clean_units.any():
            return OperatingPoint(thresholds=thresholds, basis="false-boxes", budget=budget.false_boxes)
        total_pfa = min(1.0, sum(pfa for _, pfa in budget.shares(threats)))
        return OperatingPoint(thresholds=thresholds, basis="pfa", budget=total_pfa)


def _refuse_model_labels(test: Dataset) -> None:
    if names := test.images.filter(model_role=MODEL_LABELLED)["name"].to_list():
        raise ThreatscopeError(
            f"{test.info.shown_as} has images whose labels are a model's, so they cannot judge one: "
            f"{format_list(names, 3)}. Have a person correct or confirm their labels, or take them out."
        )


def _with_distinct_names(champions: list[Champion]) -> list[Champion]:
    """Number an earlier champion that has the name of another, because one file may have served at two thresholds."""
    earlier: list[Champion] = []
    for number, champion in enumerate(champions[1:], 1):
        is_taken = any(other.name == champion.name for other in earlier)
        earlier.append(champion._replace(name=f"{champion.name} ({number})") if is_taken else champion)
    return [*champions[:1], *earlier]
