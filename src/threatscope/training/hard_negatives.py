"""Hard-negative mining: each step's worst false alarm, found in the scores that the step computes anyway.

Later collages return to these places.
"""

import numpy as np
from torch import Tensor

from threatscope.core.arrays import Floats
from threatscope.models.batch import Targets
from threatscope.training.augmentation.training_image import SourcePoint
from threatscope.training.batches import LoadedBatch

MIN_SCORE = 0.05
NEAR_CELLS = 2  # A score this near to a threat is no false alarm.


def worst_false_alarm(batch: LoadedBatch, cell_scores: Floats) -> SourcePoint | None:
    """Return the source of the highest score that is far from every label, or None if no such score is high enough.

    `cell_scores` is (B, cells, cells), as in `Loss`.
    """
    scores = _zero_near_labels(cell_scores, batch.targets)
    image_index, row, column = np.unravel_index(scores.argmax(), scores.shape)
    top_score = scores[image_index, row, column]
    if np.isnan(top_score) or top_score < MIN_SCORE:
        return None
    x, y = (np.array([column, row]) + 0.5) * batch.rgb.shape[2] / scores.shape[1]
    return _trace_to_source(batch.placements, int(image_index), x, y)


def _zero_near_labels(cell_scores: Floats, targets: Targets) -> Floats:
    scores = cell_scores.copy()
    centres, sizes = np.hsplit(targets.boxes_cxcywh.numpy() * scores.shape[1], 2)
    surroundings = np.hstack([centres - sizes / 2 - NEAR_CELLS, centres + sizes / 2 + NEAR_CELLS + 1])
    surroundings = surroundings.clip(0).astype(int)
    for image_index, (x1, y1, x2, y2) in zip(targets.image_indices.tolist(), surroundings, strict=True):
        scores[image_index, y1:y2, x1:x2] = 0
    return scores


def _trace_to_source(placements: Tensor, image_index: int, x: float, y: float) -> SourcePoint | None:
    """Return the point of a source image that is shown at (x, y) of a training image, if any is."""
    for placed_in, source_number, x1, y1, x2, y2, *affine in placements.tolist():
        if placed_in == image_index and x1 <= x < x2 and y1 <= y < y2:
            linear, shift = np.hsplit(np.reshape(affine, (2, 3)), [2])
            source_x, source_y = np.linalg.solve(linear, (x, y) - shift[:, 0])
            return int(source_number), float(source_x), float(source_y)
    return None
