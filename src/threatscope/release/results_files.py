"""The gate on COCO results files: a vendor's model, or ours in a CI job. It needs no project and no registry."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from threatscope.config.params import load_params, read_yaml
from threatscope.config.section import Section
from threatscope.config.service import Evaluate, Gate, Package
from threatscope.core.decision import DecisionRule
from threatscope.data.dataset import Dataset
from threatscope.errors import ThreatscopeError, UsageError, listing
from threatscope.evaluation.evidence import Evidence
from threatscope.evaluation.operating_point import OperatingPoint
from threatscope.evaluation.results_file import Truth, predictions_for
from threatscope.release.gate import Judgement, Rival, judge


class Criteria(Section):
    """The sections of a model's settings that a judgement depends on."""

    gate: Gate = Gate()
    package: Package = Package()
    evaluate: Evaluate = Evaluate()


@dataclass(frozen=True)
class Results:
    """One model's results file, and the thresholds at which it is to be served."""

    path: Path
    alarm: float
    review: float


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
        raise UsageError(f"Say whose criteria in {path} apply, with --model: {listing(models)}.")
    settings = dict(models[model])
    train = settings.pop("train", None)
    criteria = Criteria.parse(settings, f"{path}, models.{model}")
    if "datasets" not in document or not isinstance(train, dict):
        return criteria, []
    return criteria, load_params(path).dataset(train["dataset"]).ingest.context


def judge_results(
    truth: Truth,
    test: Dataset,
    candidate: Results,
    champion: Results | None,
    earlier: Sequence[Results],
    criteria: Criteria,
) -> tuple[Judgement, Evidence, dict[str, OperatingPoint]]:
    """Judge `candidate` on `test`, which is all or part of `truth`. Also returns its evidence and operating points."""

    def evidence_of(results: Results) -> Evidence:
        rule = DecisionRule.shared(test.about.threats, results.alarm, results.review)
        return Evidence(test, predictions_for(results.path, truth, test), rule)

    evidence = evidence_of(candidate)
    points = {}
    for decision in ("alarm", "review"):
        budget, thresholds = getattr(criteria.package, decision), dict(getattr(evidence.rule, decision))
        if evidence.outcomes.clean_units.any():
            pfa = min(1.0, sum(pfa for _, pfa in budget.shares(test.about.threats)))
            points[decision] = OperatingPoint(thresholds=thresholds, basis="pfa", budget=pfa)
        else:
            points[decision] = OperatingPoint(thresholds=thresholds, basis="false-boxes", budget=budget.false_boxes)
        if unknown := [name for name in budget.pfa_by_class if name not in test.about.threats]:
            raise ThreatscopeError(
                f"package.{decision}.pfa_by_class has {listing(unknown)}, "
                f"but the threat classes are {listing(test.about.threats, 30)}."
            )
    judgement = judge(
        evidence,
        points,
        criteria.gate,
        champion=Rival(str(champion.path), evidence_of(champion)) if champion else None,
        earlier=[Rival(str(results.path), evidence_of(results)) for results in earlier],
        budgets=criteria.package,
        resamples=criteria.evaluate.resamples,
    )
    return judgement, evidence, points
