"""Checks a teacher, a parent model and unlabelled images against the whole dataset, which training never holds."""

import logging
from pathlib import Path

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.ingestion.unlabelled_folder import NOT_AN_IMAGE, describe_left_out, read_unlabelled
from threatscope.datasets.splitting.ledger import read_ledger
from threatscope.datasets.splitting.seen_images import find_test_leakage, learnt_from, unlisted_models
from threatscope.datasets.storage import Shards
from threatscope.datasets.unlabelled import UnlabelledImages
from threatscope.pipeline.teaching_inputs import check_unlabelled_folder, unlabelled_folder
from threatscope.release.lineage.seen_lists import seen_by_bundle
from threatscope.runtime.bundle import Bundle, Manifest

logger = logging.getLogger(__name__)


def load_unlabelled(
    project: ProjectPaths, name: str, settings: Train, dataset: Dataset, shards: Shards
) -> UnlabelledImages | None:
    """Return the images of `train.unlabelled` that the model may learn from, and log what was left out."""
    folder = unlabelled_folder(project, settings)
    if folder is None:
        return None
    check_unlabelled_folder(project, name, settings)
    ingest = load_params(project.params).dataset(settings.dataset).ingest
    ledger = read_ledger(project.ledger(settings.dataset))
    unlabelled = read_unlabelled(folder, str(settings.unlabelled), ingest, dataset, shards, ledger)
    logger.info(
        f"{name}: {len(unlabelled.images):,} unlabelled images of {settings.unlabelled} are used. "
        f"Files left out: {describe_left_out(unlabelled.left_out)}."
    )
    if NOT_AN_IMAGE in unlabelled.left_out["rule"]:
        logger.info(f"{name}: any labels in {settings.unlabelled} are ignored. To use them, `add` that folder instead.")
    return unlabelled


def check_teacher(
    project: ProjectPaths, name: str, settings: Train, folder: Path, dataset: Dataset, shards: Shards
) -> None:
    """Refuse the teacher in `folder` if it has another window, or would spoil the validation data of `name`."""
    teacher = f"the teacher {settings.teacher}"
    _check_window(f"{name}: {teacher}", Bundle.load(folder).manifest, shards)
    check_seen_images(project, name, settings, teacher, folder, dataset)


def _check_window(subject: str, teacher: Manifest, shards: Shards) -> None:
    """Refuse a teacher with another window. `subject` begins the message, and names the teacher."""
    if teacher.preprocessing.window != shards.window:
        raise ThreatscopeError(
            f"{subject} reads images with the window {teacher.preprocessing.window or 'none'}, but the dataset's is "
            f"{shards.window or 'none'}, so it would be shown other grey levels than it knows. "
            "Choose another teacher, or give both the same ingest.window."
        )


def check_seen_images(
    project: ProjectPaths, name: str, settings: Train, description: str, folder: Path, dataset: Dataset
) -> None:
    """Refuse a teacher or a parent model that has learnt from validation images, and warn of what the gate will find.

    Its bundle is in `folder`, and `dataset` has all its splits. One that was only tuned on the validation images
    passes, as the model `name` is tuned on them too.
    """
    subject = f"{name}: {description}"
    seen = seen_by_bundle(project, folder, description)
    ledger = read_ledger(project.ledger(settings.dataset))
    if leaked := find_test_leakage(learnt_from(seen, ledger), dataset, ledger, split="val").leaked:
        raise ThreatscopeError(
            f"{subject} has learnt from {len(leaked):,} validation images, their copies or their groups: "
            f"{format_list(leaked, 3)}. The thresholds of {name} would be chosen on scores that are too good. "
            "Train that model without them, or name them in validate.set_aside.files."
        )
    if leaked := find_test_leakage(seen, dataset, ledger).leaked:
        logger.warning(
            f"{subject} has seen {len(leaked):,} test images, their copies or their groups, so {name} will fail "
            f"the gate: {format_list(leaked, 3)}."
        )
    if unknown := unlisted_models(seen):
        logger.warning(
            f"{subject} may have seen test images, so {name} can go into service only by an override. "
            f"There is no list of the images of {format_list(unknown)}."
        )
