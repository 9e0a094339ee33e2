"""The `score` command: evaluates anyone's COCO results file as our own models are evaluated."""

from dataclasses import replace
from pathlib import Path

from threatscope.config.evaluation import Evaluate
from threatscope.config.names import fold
from threatscope.core.decision import DecisionRule
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import Dataset
from threatscope.evaluation.ground_truth import load_truth, read_json_file
from threatscope.evaluation.metrics import Metrics, compute_metrics
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.results_file import only_scanned_images, parse_results
from threatscope.evaluation.scan_output import is_from_scan, truncation_notes


def evaluate_results_file(
    source: str,
    results: Path,
    threshold: float,
    split: str | None,
    first_category: int,
    context: list[str],
    group: str | None,
    resamples: int,
) -> Metrics:
    """Return the content of `metrics.json` for the predictions in `results`, against the labels in `source`.

    A box raises the alarm at a score of `threshold`. `load_truth` explains the arguments that select the labels.
    """
    document = read_json_file(results)
    truth, dataset = load_truth(source, split, first_category, context, group)
    if is_from_scan(document):
        dataset = _with_more_context(dataset, document["info"].get("context", []))
    predictions = parse_results(document, results, truth, dataset)

    notes = truncation_notes(document, predictions, threshold)
    if is_from_scan(document):
        total = len(dataset.images)
        dataset = only_scanned_images(dataset, document)
        if left_out := total - len(dataset.images):
            notes.append(f"The scan did not read {left_out:,} of the truth's {total:,} images. They are left out.")

    rule = DecisionRule.shared(dataset.info.threats, threshold)
    points = {"alarm": OperatingPoint(thresholds=dict(rule.alarm))}
    metrics = compute_metrics(EvaluationResult(dataset, predictions, rule), points, Evaluate(resamples=resamples))
    return metrics | {"notes": [*notes, *metrics["notes"]]}


def _with_more_context(dataset: Dataset, model_context: list[str]) -> Dataset:
    """Make the model's context classes context in `dataset` too, because it cannot raise an alarm on them."""
    folded = {fold(name) for name in model_context}
    more = [name for name in dataset.info.classes if fold(name) in folded]
    context = list(dict.fromkeys([*dataset.info.context, *more]))
    return replace(dataset, info=dataset.info.model_copy(update={"context": context}))
