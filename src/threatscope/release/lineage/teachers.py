"""Lineage of a distilled model: its teacher, and the unlabelled images that it learnt from."""

import hashlib
import shutil
from pathlib import Path

import polars as pl

from threatscope.release.lineage.parent_models import LocatedVersion, find_version
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import Version
from threatscope.release.version_files import BUNDLE, PROVENANCE, SEEN_FILE
from threatscope.runtime.bundle import Bundle

# The tags of a run and of a version.
TEACHER_TAG = "teacher"  # NAME/VERSION, or a folder as params.yaml gives it.
TEACHER_SHA256_TAG = "teacher_sha256"
TEACHER_SYNTHETIC_TAG = "teacher_synthetic_data"
UNLABELLED_TAG = "unlabelled"  # The folder, as params.yaml gives it.
UNLABELLED_IMAGES_TAG = "unlabelled_images"  # How many of its images training was given.
MODEL_LABELLED_TAG = "model_labelled_images"  # How many of those the kept weights had learnt from.
UNLABELLED_SHA256_TAG = "unlabelled_sha256"
UNLISTED_TAG = "unlisted_models"  # The teachers and parent models whose images are not known.
TEACHING_TAGS = (
    TEACHER_TAG,
    TEACHER_SHA256_TAG,
    TEACHER_SYNTHETIC_TAG,
    UNLABELLED_TAG,
    UNLABELLED_IMAGES_TAG,
    UNLABELLED_SHA256_TAG,
    MODEL_LABELLED_TAG,
    UNLISTED_TAG,
)


def teacher_tags(label: str, teacher: Bundle) -> dict[str, str]:
    """Return the tags for a training that learns from `teacher`, which people know as `label`."""
    return {
        TEACHER_TAG: label,
        TEACHER_SHA256_TAG: teacher.sha256,
        TEACHER_SYNTHETIC_TAG: str(teacher.manifest.synthetic).lower(),
    }


def unlabelled_tags(folder: str, images: pl.DataFrame) -> dict[str, str]:
    """Return the tags for a training that learns from these `images` of a folder, which are sorted by hash."""
    return {
        UNLABELLED_TAG: folder,
        UNLABELLED_IMAGES_TAG: str(len(images)),
        UNLABELLED_SHA256_TAG: hashlib.sha256("".join(images["sha256"]).encode()).hexdigest(),
    }


def find_teacher(versions: ModelVersions, student: Version) -> LocatedVersion | None:
    """Return the version that taught `student`, or None if it had no teacher or that is no version in this store."""
    return find_version(versions, student.tags.get(TEACHER_TAG, ""), student.tags.get(TEACHER_SHA256_TAG))


def save_teacher(versions: ModelVersions, teacher: Version, folder: Path) -> None:
    """Save a version's whole bundle into `folder`, with the list of the images that it has seen."""
    files = versions.files(teacher)
    Bundle.load(files / BUNDLE).save(folder)
    shutil.copyfile(files / PROVENANCE / SEEN_FILE, folder / SEEN_FILE)
