"""The notes in `metrics.json`: what a reader must know about the test set before trusting the metrics."""

from collections.abc import Iterator, Mapping

from threatscope.core.errors import format_list
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import MODEL_LABELLED
from threatscope.datasets.slices import DIFFICULTY_RULE
from threatscope.evaluation.result import EvaluationResult


def list_caveats(evaluation: EvaluationResult, points: Mapping[str, OperatingPoint]) -> list[str]:
    """Return the notes on the test set, the thresholds and the labels, in whole sentences and without repeats."""
    info = evaluation.truth.info
    notes = []
    if info.synthetic:
        notes.append("The images are synthetic. These figures say nothing about real scans.")
    for point in points.values():
        notes += point.notes
    if not evaluation.matches.clean.any():
        notes.append("The test images include no clean ones, so there is no Pfa to report.")
    if evaluation.resampling.note:
        notes.append(evaluation.resampling.note)
    if info.difficulty_is_derived:
        notes.append(f"Normal and hard are derived, not labelled. {DIFFICULTY_RULE}")
    if absent := [name for name in info.threats if name not in evaluation.coco_matches.classes]:
        notes.append(f"No test image shows {', '.join(absent)}; mAP is the mean of the other classes.")
    notes += _label_caveats(evaluation)
    return list(dict.fromkeys(notes))


def _label_caveats(evaluation: EvaluationResult) -> Iterator[str]:
    """Say how a model's labels, crowds and difficult threats were counted, and whether class ids seem shifted."""
    truth = evaluation.truth
    if model_labelled := len(truth.images.filter(model_role=MODEL_LABELLED)):
        yield f"The labels of {model_labelled:,} images are a model's, so the figures flatter it and those like it."
    if crowds := truth.threat_boxes["crowd"].sum():
        yield f"{crowds:,} boxes are on crowds. They count in no figure, and a detection on one is not false."

    difficult = evaluation.matches.threats["difficult"].fill_null(False).to_numpy()
    if difficult.any():
        caught = evaluation.alarm.threats
        yield (
            f"{difficult.sum():,} of {len(difficult):,} threats are marked difficult. They count in every figure, "
            f"though Pascal VOC's protocol leaves them out. The alarm catches {caught[difficult].sum():,} of them, "
            f"and {caught[~difficult].sum():,} of the other {(~difficult).sum():,}."
        )

    labelled = set(truth.boxes["class"])
    predicted = set(evaluation.predictions["class"])
    only_predicted = sorted(predicted - labelled)
    only_labelled = sorted(labelled - predicted)
    if only_predicted and only_labelled:
        yield (
            f"Only the predictions have {format_list(only_predicted)}, and only the labels have "
            f"{format_list(only_labelled)}. Check that both number their classes alike."
        )
