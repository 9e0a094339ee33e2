"""Anyone's predictions in COCO's results format, and the truth that their ids refer to."""

from dataclasses import replace
from pathlib import Path

from threatscope.config.evaluation import Evaluate
from threatscope.config.names import fold
from threatscope.core.decision import DecisionRule
from threatscope.core.thresholds import OperatingPoint
from threatscope.evaluation.ground_truth import load_truth, read_json_file
from threatscope.evaluation.metrics import Metrics, compute_metrics
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.results_file import only_scanned_images, predictions_covering
from threatscope.evaluation.scan_output import (
    cut_note,
    is_from_scan,
)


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
    document = read_json_file(results)
    truth, dataset = load_truth(source, split, first_category, context, group)
    if is_from_scan(document):  # What is context to the model is no threat.
        known = set(map(fold, document["info"].get("context", [])))
        context = list(dict.fromkeys([*context, *(name for name in dataset.info.classes if fold(name) in known)]))
        dataset = replace(dataset, info=dataset.info.model_copy(update={"context": context}))
    predictions = predictions_covering(document, results, truth, dataset)
    rule = DecisionRule.shared(dataset.info.threats, threshold)
    points = {"alarm": OperatingPoint(thresholds=dict(rule.alarm))}
    notes = cut_note(document, predictions, threshold)
    if is_from_scan(document):
        total, dataset = len(dataset.images), only_scanned_images(dataset, document)
        if left_out := total - len(dataset.images):
            notes.append(f"The scan did not read {left_out:,} of the truth's {total:,} images. They are left out.")
    figures = compute_metrics(EvaluationResult(dataset, predictions, rule), points, Evaluate(resamples=resamples))
    return figures | {"notes": [*notes, *figures["notes"]]}
