"""Matches a teacher's classes to its student's, by name."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.training.augmentation.pipeline import teaches_context
from threatscope.training.job import Job


def match_classes(teacher_classes: Sequence[str], job: Job) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the student's id for each of the teacher's classes, and for each of the student's whether it is known.

    The id is -1 for a class that the student does not learn. A class is unknown if the student learns it and the
    teacher lacks it, so that the teacher's silence about it means nothing.
    """
    info = job.dataset.info
    learnt = info.classes if teaches_context(job) else info.threats
    if not set(teacher_classes) & set(info.threats):
        raise ThreatscopeError(
            f"{job.label}: train.teacher finds {format_list(teacher_classes)}, but the threats of "
            f"{job.settings.dataset} are {format_list(info.threats)}. Classes are matched by name. Choose another "
            "teacher, or rename the classes."
        )
    unknown = [name for name in learnt if name not in teacher_classes]
    if unknown and not job.traits.soft_labels:
        raise ThreatscopeError(
            f"{job.label}: train.teacher does not know {format_list(unknown)}, which {job.settings.network_name} would "
            "then learn as background. Choose a teacher that knows every class, or train a YOLO."
        )
    student_ids = [info.classes.index(name) if name in learnt else -1 for name in teacher_classes]
    return np.array(student_ids, np.int64), ~np.isin(info.classes, unknown)
