"""Notes on the labels that count differently here than a reader of the figures may expect."""

from threatscope.core.errors import format_list
from threatscope.datasets.dataset import MODEL_LABELLED
from threatscope.evaluation.result import EvaluationResult


def label_notes(evaluation: EvaluationResult) -> list[str]:
    """Says how crowds and difficult threats went into the figures, and whether the classes' ids seem shifted."""
    notes = []
    if by_model := len(evaluation.truth.images.filter(model_role=MODEL_LABELLED)):
        notes.append(f"The labels of {by_model:,} images are a model's, so the figures flatter it and those like it.")
    if crowds := evaluation.truth.threat_boxes["crowd"].sum():
        notes.append(f"{crowds:,} boxes are on crowds. They count in no figure, and a detection on one is not false.")
    difficult = evaluation.matches.threats["difficult"].fill_null(False).to_numpy()
    if difficult.any():
        caught = evaluation.alarm.threats
        notes.append(
            f"{difficult.sum():,} of {len(difficult):,} threats are marked difficult. They count in every figure, "
            f"though Pascal VOC's protocol leaves them out. The alarm catches {caught[difficult].sum():,} of them, "
            f"and {caught[~difficult].sum():,} of the other {(~difficult).sum():,}."
        )
    labelled, predicted = (set(table["class"]) for table in (evaluation.truth.boxes, evaluation.predictions))
    if (only_predicted := predicted - labelled) and (only_labelled := labelled - predicted):
        notes.append(
            f"Only the predictions have {format_list(sorted(only_predicted))}, and only the labels have "
            f"{format_list(sorted(only_labelled))}. Check that both number their classes alike."
        )
    return notes
