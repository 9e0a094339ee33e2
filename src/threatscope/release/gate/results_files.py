"""The gate on COCO results files: a vendor's model, or ours in a CI job. It needs no project and no registry."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from threatscope.config.evaluation import Evaluate
from threatscope.config.gate import Gate
from threatscope.config.package import Budget, Package
from threatscope.config.params import load_params, read_yaml
from threatscope.core.decision import DecisionRule
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.core.settings import Section
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import MODEL_LABELLED, Dataset
from threatscope.evaluation.ground_truth import Truth
from threatscope.evaluation.metrics import compute_metrics
from threatscope.evaluation.model_report import model_report
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.results_file import results_covering
from threatscope.release.gate.champion_thresholds import fair_threshold
from threatscope.release.gate.gate import Champion, run_gate
from threatscope.release.gate.report import verdict_sections
from threatscope.release.gate.report_intervals import with_gate_bounds
from threatscope.release.gate.result import Check, GateResult


class Criteria(Section):
    """The sections of a model's settings that a judgement depends on."""

    gate: Gate = Gate()
    package: Package = Package()
    evaluate: Evaluate = Evaluate()


@dataclass(frozen=True)
class ResultsFile:
    """One model's results file, and the thresholds at which it is to be served."""

    path: Path
    alarm: float
    review: float
    assumed: tuple[str, ...] = ()  # The decisions whose thresholds were not given, and are the candidate's.

    def in_words(self, role: str) -> str:
        words = f"The {role} {self.path} was scored with alarm at {self.alarm:g} and review at {self.review:g}."
        if self.assumed:
            words += f" For {' and '.join(self.assumed)}, its own threshold was not given, so it has the candidate's."
        return words


def read_criteria(path: Path, model: str | None) -> tuple[Criteria, list[str]]:
    """The criteria in a project's params.yaml or in a file of their own, and the context classes that it names."""
    if not path.is_file():
        raise UsageError(f"{path} does not exist.")
    document = read_yaml(path)
    if not isinstance(document, dict) or "models" not in document:
        if model:
            raise UsageError(f"--model is {model}, but {path} has no `models`. Leave --model out.")
        return Criteria.parse(document, path), []

    models = document["models"]
    if not isinstance(models, dict) or not all(isinstance(settings, dict) for settings in models.values()):
        raise ThreatscopeError(f"{path}: `models` should be a map from names to settings.")
    if model is None and len(models) == 1:
        (model,) = models
    if model not in models:
        raise UsageError(f"Say whose criteria in {path} apply, with --model: {format_list(models)}.")
    settings = dict(models[model])
    settings.pop("train", None)
    criteria = Criteria.parse(settings, f"{path}, models.{model}")
    if "datasets" not in document:
        return criteria, []
    params = load_params(path)
    return criteria, params.dataset(params.model(str(model)).train.dataset).ingest.context


class ResultsGate:
    """One candidate's results before the gate.

    `test` is the part of `truth` to judge on. `champions` has the current one first, and is empty for a first model.
    """

    def __init__(
        self, truth: Truth, test: Dataset, candidate: ResultsFile, champions: Sequence[ResultsFile], criteria: Criteria
    ) -> None:
        if by_model := test.images.filter(model_role=MODEL_LABELLED)["name"].to_list():
            raise ThreatscopeError(
                f"{test.info.shown_as} has images whose labels are a model's, so they cannot judge one: "
                f"{format_list(by_model, 3)}. Have a person correct or confirm their labels, or take them out."
            )
        self.truth, self.test, self.criteria = truth, test, criteria
        self.candidate = candidate
        self.evaluation = self._evidence(candidate)
        self.points = {decision: self._point(decision) for decision in ("alarm", "review")}
        rivals = [self._rival(results) for results in champions]
        for place in range(2, len(rivals)):  # One file may have served at several thresholds.
            if rivals[place].name in [rival.name for rival in rivals[1:place]]:
                rivals[place] = rivals[place]._replace(name=f"{rivals[place].name} ({place})")
        checks: list[Check] = []
        notes = [candidate.in_words("candidate")]
        for place, (results, rival) in enumerate(zip(champions, rivals, strict=True)):
            checks += self._at_fair_thresholds(results, rival, "--earlier" if place else "--champion")
            notes.append(results.in_words("earlier champion" if place else "champion"))
        self.judgement = self._judge(rivals, checks, notes)

    def report(self) -> str:
        figures = compute_metrics(self.evaluation, self.points, self.criteria.evaluate)
        figures = with_gate_bounds(figures, self.evaluation, self.criteria.evaluate.resamples)
        facts = {
            "ResultsFile": str(self.candidate.path),
            "Test set": self.test.info.shown_as,
        }
        verdict = verdict_sections(self.judgement)
        return model_report(self.candidate.path.name, self.evaluation, figures, facts, None, verdict=verdict)

    def _judge(self, rivals: Sequence[Champion], checks: Sequence[Check] = (), notes: Sequence[str] = ()) -> GateResult:
        return run_gate(
            self.evaluation,
            self.points,
            self.criteria.gate,
            champion=rivals[0] if rivals else None,
            earlier=rivals[1:],
            budgets=self.criteria.package,
            other_checks=checks,
            other_notes=notes,
            resamples=self.criteria.evaluate.resamples,
        )

    def _at_fair_thresholds(self, results: ResultsFile, rival: Champion, option: str) -> Iterator[Check]:
        """If the candidate's thresholds sell a champion short, the margins must also hold at its best ones."""
        fair = {
            decision: threshold
            for decision in results.assumed
            if (
                threshold := fair_threshold(
                    self.evaluation, rival.evaluation, self.points[decision], self.criteria.gate
                )
            )
        }
        if not fair:
            return
        alarm = fair.get("alarm", results.alarm)
        tuned = replace(results, alarm=alarm, review=min(alarm, fair.get("review", results.review)))
        without_champion = {check.name for check in self._judge([]).checks}
        comparison = self._judge([self._rival(tuned)])
        lost = [check for check in comparison.checks if check.blocks and check.name not in without_champion]
        name = f"comparison with {results.path} at its best thresholds"
        finding = (
            "its scores seem to be on another scale. "
            f"With alarm at {tuned.alarm:g} and review at {tuned.review:g}, its best within the budgets"
        )
        if lost:
            advice = f"Give its own thresholds with {option}-alarm and {option}-review"
            yield Check(name, "inconclusive", f"{finding}, {lost[0].name} goes {lost[0].reason}. {advice}")
        else:
            yield Check(name, "pass", f"{finding}, the margins hold")

    def _evidence(self, results: ResultsFile) -> EvaluationResult:
        rule = DecisionRule.shared(self.test.info.threats, results.alarm, results.review)
        return EvaluationResult(self.test, results_covering(results.path, self.truth, self.test), rule)

    def _rival(self, results: ResultsFile) -> Champion:
        evaluation = self._evidence(results)
        if not evaluation.review.threats.any():  # Any candidate would beat it.
            raise ThreatscopeError(
                f"{results.path} catches no threat at {results.review:g}, so it cannot stand for a champion. "
                "Check that it is of these images and its thresholds are right, or leave it out."
            )
        return Champion(str(results.path), evaluation)

    def _point(self, decision: str) -> OperatingPoint:
        """The candidate's thresholds with their budget, which is in false boxes if there are no clean images."""
        budget: Budget = getattr(self.criteria.package, decision)
        threats, thresholds = self.test.info.threats, dict(getattr(self.evaluation.rule, decision))
        if unknown := [name for name in budget.pfa_by_class if name not in threats]:
            raise ThreatscopeError(
                f"package.{decision}.pfa_by_class has {format_list(unknown)}, but the threat classes are "
                f"{format_list(threats, 30)}. Correct the name, or remove it."
            )
        if not self.evaluation.matches.clean_units.any():
            return OperatingPoint(thresholds=thresholds, basis="false-boxes", budget=budget.false_boxes)
        total = min(1.0, sum(pfa for _, pfa in budget.shares(threats)))
        return OperatingPoint(thresholds=thresholds, basis="pfa", budget=total)
