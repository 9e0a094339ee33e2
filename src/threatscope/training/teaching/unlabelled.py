"""Learning from unlabelled images: when they are labelled, how many of them, and the labels that they have now.

A teacher labels them once. Without one, the student labels them itself as it improves (self-training).
"""

import logging
import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from threatscope.core.detections import NO_DETECTIONS, Detections
from threatscope.core.progress import with_progress
from threatscope.training.augmentation.pipeline import takes_soft_labels
from threatscope.training.augmentation.training_image import SourceImage
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job
from threatscope.training.scored_boxes import join_detections, scale_boxes, select_detections
from threatscope.training.teaching.flips import Flip
from threatscope.training.teaching.teacher import Teacher

logger = logging.getLogger(__name__)


class Schedule(NamedTuple):
    """When the images are labelled, and what that may cost. Both are in shares of the run's budget."""

    starts: tuple[float, ...]
    max_cost: float  # Of each round.


WITH_TEACHER = Schedule(starts=(0.02,), max_cost=0.3)  # The wait keeps the warm-up's share of a budget of minutes.
SELF_TRAINING = Schedule(starts=(0.35, 0.65), max_cost=0.15)
TRAINING_COST = 4  # Learning from a pixel takes about as long as labelling this many.
MIN_SOFT_LABEL = 0.4  # A soft label below this is doubtful.
CHUNK_IMAGES = 32  # The clock is read after each chunk.
XRAY_FLIPS = (Flip(), Flip(mirror_x=True, transpose=True))
OTHER_FLIPS = (Flip(), Flip(mirror_x=True))


class ModelLabels:
    """A model's labels for the first of a job's unlabelled images, in the order of their hashes."""

    def __init__(self, job: Job) -> None:
        assert job.unlabelled is not None
        self.job = job
        self.shards = job.unlabelled.shards
        self.hashes = job.unlabelled.images["sha256"]
        self.schedule = WITH_TEACHER if job.teacher else SELF_TRAINING
        self.flips = XRAY_FLIPS if job.plan.kind == "xray" else OTHER_FLIPS
        self.labelled_at = -1.0  # The run's progress when the last round began.
        self.labels: list[Detections] = []  # In shares of each image's sides.
        self.images_used = 0  # The most that a round has given to training. A round with no confident box gives none.

    def are_due(self, progress: float) -> bool:
        """Return whether a round of labelling should begin, now that this share of the budget is spent."""
        return any(self.labelled_at < start <= progress for start in self.schedule.starts)

    def renew(self, teacher: Teacher, progress: float, share_of_time: Callable[[], float]) -> None:
        """Label as many images as the budget allows, in place of the last round's labels.

        `share_of_time` gives the share that is spent of the run's minutes, or 0 if it has none.
        """
        deadline = share_of_time() + self.schedule.max_cost
        hashes = self.hashes.head(self._most_images()).to_list()
        self.labelled_at = progress
        self.labels = []
        starts = range(0, len(hashes), CHUNK_IMAGES)
        for start in with_progress(starts, "Labelling", len(starts)):
            self.labels += teacher.label_images(self.shards, hashes[start : start + CHUNK_IMAGES], self.flips)
            if share_of_time() >= deadline:
                break
        if self._count_confident():
            self.images_used = max(self.images_used, len(self.labels))
        self._log_round()

    def add_to_cache(self, cache: ImageCache) -> None:
        """Put the images that have labels into the cache."""
        cache.add(self.shards, self.hashes.head(len(self.labels)))

    def source_images(self, cache: ImageCache) -> list[SourceImage]:
        """Return the model-labelled images. There are none if the model is sure of no box in any of them."""
        if not self._count_confident():
            return []
        min_score = MIN_SOFT_LABEL if takes_soft_labels(self.job) else 1
        sources = []
        for number, labels in enumerate(self.labels):
            sha256 = self.hashes[number]
            height, width = cache[sha256].shape[:2]
            labels = scale_boxes(labels, (width, height))
            boxes_xyxy, scores, class_ids = select_detections(labels, labels.scores >= min_score)[:3]
            doubtful = select_detections(labels, labels.scores < min_score)
            sources.append(SourceImage(sha256, class_ids, boxes_xyxy, [], scores, doubtful))
        return sources

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for training to continue."""
        joined = join_detections([NO_DETECTIONS, *self.labels])
        return {
            "labelled_at": self.labelled_at,
            "images_used": self.images_used,
            "box_counts": [len(labels.scores) for labels in self.labels],
            "columns": [torch.from_numpy(column) for column in joined[:3]],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from what `state_dict` returned."""
        self.labelled_at = state["labelled_at"]
        self.images_used = state["images_used"]
        columns = [column.numpy() for column in state["columns"]]
        spans = pairwise(accumulate(state["box_counts"], initial=0))
        self.labels = [Detections(*(column[start:end] for column in columns)) for start, end in spans]

    def _most_images(self) -> int:
        """Return how many images a round may label within a budget of steps or epochs."""
        plan = self.job.plan
        if plan.max_steps == math.inf:
            return len(self.hashes)
        trained_images = plan.max_steps * plan.batch * (plan.training_image_size / plan.image_size) ** 2
        return math.ceil(self.schedule.max_cost * TRAINING_COST * trained_images / len(self.flips))

    def _count_confident(self) -> int:
        return sum(int((labels.scores == 1).sum()) for labels in self.labels)

    def _log_round(self) -> None:
        label = self.job.label
        message = f"{label}: labelled {len(self.labels):,} of {len(self.hashes):,} unlabelled images"
        if len(self.labels) < len(self.hashes):
            message += ", which is all that the budget can use"
        if confident := self._count_confident():
            logger.info(f"{message}, with {confident:,} confident boxes")
        else:
            logger.warning(f"{message}. No box in them can be trusted, so training goes on without them.")
