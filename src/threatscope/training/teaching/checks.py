"""What `train.teacher` and `train.unlabelled` need of a job. It is checked before any image is read."""

import logging

import numpy as np

from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.runtime.bundle import Bundle
from threatscope.training.job import Job
from threatscope.training.teaching.classes import match_classes

logger = logging.getLogger(__name__)


def check_teaching(job: Job) -> None:
    """Refuse a student or a teacher that cannot be used, and warn of what the teacher cannot give."""
    if job.traits.interface.has_masks and (job.teacher or job.unlabelled):
        raise ThreatscopeError(
            f"{job.label} learns masks, but train.teacher and train.unlabelled give it only boxes. "
            "Remove them, or use a network without segment."
        )
    if not job.teacher:
        return
    manifest = Bundle.load(job.teacher).manifest
    _, known_classes = match_classes(manifest.classes, job)
    if unknown := np.array(job.dataset.info.classes)[~known_classes].tolist():
        logger.warning(
            f"{job.label}: train.teacher does not know {format_list(unknown)}, so only your labels teach it."
        )
    if job.shards.wiener and job.shards.wiener != manifest.preprocessing.wiener:
        logger.warning(
            f"{job.label}: train.teacher sees the images after a Wiener filter that it was not trained with, so it may "
            "label them less well. To avoid that, set train.pixels to original."
        )
