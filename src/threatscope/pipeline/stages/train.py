"""The `train` stage trains a model, and resumes from the checkpoint of an interrupted run with the same inputs."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl
from filelock import FileLock, Timeout

from threatscope.config.params import Params
from threatscope.config.parts import locate_parts
from threatscope.config.paths import ModelFolders, ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.config.training import Train
from threatscope.core.errors import format_list
from threatscope.core.files import read_json, write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.splitting.seen_images import SEEN, STORED_SEEN, UNLABELLED, unlisted_models
from threatscope.datasets.storage import Shards
from threatscope.datasets.summary import count_values
from threatscope.models.pretrained import manifest_beside
from threatscope.pipeline.pretrained_links import backbone_file, weights_file
from threatscope.pipeline.teaching_checks import check_seen_images, check_teacher, load_unlabelled
from threatscope.pipeline.teaching_inputs import check_teacher_folder, teacher_folder
from threatscope.pipeline.user_parts import parts_fingerprint
from threatscope.release.audit_log.record import Record
from threatscope.release.lineage.parent_models import PARENT_TAG, parent_folder_tags, parent_tags, save_parent_weights
from threatscope.release.lineage.seen_lists import seen_by_bundle
from threatscope.release.lineage.teachers import (
    MODEL_LABELLED_TAG,
    TEACHER_SHA256_TAG,
    TEACHER_SYNTHETIC_TAG,
    TEACHER_TAG,
    UNLISTED_TAG,
    save_teacher,
    teacher_tags,
    unlabelled_tags,
)
from threatscope.release.lineage.training_data import describe_training_data
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import Reference, Version
from threatscope.release.registry.runs import MOST_TAG_CHARACTERS, RunRecord, log_in_background
from threatscope.release.registry.store import Store
from threatscope.release.version_files import SEEN_FILE
from threatscope.runtime.bundle import MANIFEST, WEIGHTS, Bundle
from threatscope.runtime.record import history
from threatscope.training.job import Epoch, Job
from threatscope.training.run import train
from threatscope.training.starting_point import find_starting_point

logger = logging.getLogger(__name__)

SETTINGS = (Train,)  # What it reads of `ingest` is watched by value, in `teaching_inputs`.

LEFT_OUT_FILE = "unlabelled-left-out.csv"


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Train the model `name`."""
    train_model(project, project.model(name), params.model(name).train, params.tracking)


def train_model(
    project: ProjectPaths,
    folders: ModelFolders,
    settings: Train,
    tracking: Tracking,
    tags: Mapping[str, str] | None = None,
) -> None:
    """Train a model, and write its weights and its history into `folders.run`. `tags` go to its MLflow run."""
    store = Store(project, tracking)
    run_job(store, job_for(store, folders.name, settings), folders.run, tags or {})


def job_for(store: Store, name: str, settings: Train) -> Job:
    """Gather all that a training needs: its data without the test split, what else it learns from, its fingerprint."""
    project = store.project
    locate_parts(settings, project.root, f"{name}: train")
    whole_dataset = Dataset.load(project.derived(settings.dataset, settings.data))
    shards = Shards(project.derived(settings.dataset, settings.pixels))
    weights, tags = _pretrained_weights(store, name, settings)
    if weights and PARENT_TAG in tags:
        check_seen_images(
            project, name, settings, f"the parent model {settings.weights}", weights.parent, whole_dataset
        )
    backbone = None if weights else backbone_file(project, settings)
    settings, pretrained, source = find_starting_point(settings, weights, backbone)
    teacher, tags_of_teacher = _teacher(store, name, settings)
    if teacher:
        check_teacher(project, name, settings, teacher, whole_dataset, shards)
    unlabelled = load_unlabelled(project, name, settings, whole_dataset, shards)
    # Training never holds a test image, so no choice can depend on one.
    dataset = whole_dataset.where(pl.col("split") != "test")
    fingerprint = project.fingerprint("train").read_text(encoding="utf-8") + parts_fingerprint(settings).decode()
    tags |= tags_of_teacher
    return Job(
        settings,
        dataset,
        shards,
        project.checkpoints,
        pretrained,
        name,
        fingerprint,
        tags,
        teacher=teacher,
        unlabelled=unlabelled,
        pretrained_source=source,
    )


def run_job(
    store: Store, job: Job, out: Path, tags: Mapping[str, str], on_epoch: Callable[[Epoch], None] | None = None
) -> RunRecord:
    """Train or resume a job while logging it to MLflow, write its outputs into `out`, and return its record.

    `on_epoch` gets each epoch's figures, and may raise to stop the training.
    """
    with _training_lock(job):
        seen = _seen_images(store.project, job)  # Now, as a teacher's folder may be replaced during a long training.
        record = _run_record(store.project, job, {**_data_tags(job, seen), **tags})
        with log_in_background(store, record, job.history):
            trained = train(job, on_epoch)

        job.save_bundle(out, trained.weights)
        results: dict[str, Any] = {
            "best_epoch": trained.best_epoch,
            "best_val_map50": trained.val_map50,
            "steps": trained.steps,
        }
        if trained.carried:
            results["carried"] = trained.carried
        if job.unlabelled:  # The budget may not reach them all, and the best epoch may come before the first labels.
            count = trained.history[trained.best_epoch - 1]["model_labelled_images"]
            record = record.model_copy(update={"tags": record.tags | {MODEL_LABELLED_TAG: str(int(count))}})
        record = record.model_copy(update={"results": results})
        write_json(out / "run.json", record.model_dump())
        write_json(out / "history.json", trained.history)
        seen.write_parquet(out / SEEN_FILE)
        if job.unlabelled:
            job.unlabelled.left_out.write_csv(out / LEFT_OUT_FILE)
        return record


def _pretrained_weights(store: Store, name: str, settings: Train) -> tuple[Path | None, dict[str, str]]:
    """Return the file of `train.weights` unless it is a download, and its tags if it is a parent model's."""
    if file := weights_file(store.project, settings):
        if not manifest_beside(file):
            return file, {}
        return file, parent_folder_tags(str(settings.weights), Bundle.load(file.parent))
    if not settings.registered_weights:
        return None, {}
    parent = _look_up(store, name, settings.registered_weights)
    if parent is None:
        logger.info(f"{name}: it has no champion yet, so it starts from {settings.backbone or 'scratch'}")
        return None, {}
    versions, version = parent
    folder = store.project.parent_models / str(version)
    save_parent_weights(versions, version, folder)
    return folder / WEIGHTS, parent_tags(version)


def _teacher(store: Store, name: str, settings: Train) -> tuple[Path | None, dict[str, str]]:
    """Return the folder of the teacher's bundle, and the tags that name it."""
    if not settings.teacher:
        return None, {}
    check_teacher_folder(store.project, name, settings)
    if folder := teacher_folder(store.project, settings):
        return folder, teacher_tags(settings.teacher, Bundle.load(folder))
    teacher = _look_up(store, name, settings.teacher)
    if teacher is None:
        logger.info(f"{name}: it has no champion yet, so it has no teacher")
        return None, {}
    versions, version = teacher
    folder = store.project.teachers / str(version)
    save_teacher(versions, version, folder)
    return folder, teacher_tags(str(version), Bundle.load(folder))


def _look_up(store: Store, name: str, registered_name: str) -> tuple[ModelVersions, Version] | None:
    """Return the version that a name stands for. None if it is the champion of the model `name`, which has none yet.

    A name is looked up as training starts, and is no dependency of the stage. Otherwise each promotion would retrain.
    """
    reference = Reference.parse(registered_name)
    record = Record(store.project, store.settings, reference.name, store.uri)
    entries = record.entries()
    if reference.name == name and reference.is_champion and history.champion(entries) is None:
        return None
    return record.versions, record.versions.resolve(reference, entries)


@contextmanager
def _training_lock(job: Job) -> Iterator[None]:
    """Wait until no other process trains this job, and keep others from doing so during the block."""
    lock = FileLock(job.folder / "lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:  # A stage outlives a `dvc` that was killed.
        logger.info(f"{job.label}: another process is training this very model. Waiting for it.")
        held = lock.acquire()
    with held:
        yield


def _seen_images(project: ProjectPaths, job: Job) -> pl.DataFrame:
    """Return the images that the model has seen, with those that its parent model and its teacher saw."""
    tables = [pl.concat([job.training.images, job.validation.images]).select(*SEEN.names(), "split")]
    if job.unlabelled:
        tables.append(job.unlabelled.images.select(*SEEN.names(), split=pl.lit(UNLABELLED)))
    # Of a file of weights that is no bundle's, such as a published one, no list is expected.
    if job.pretrained and any(job.pretrained.with_name(file).is_file() for file in (MANIFEST, SEEN_FILE)):
        tables.append(seen_by_bundle(project, job.pretrained.parent, f"the parent model {job.settings.weights}"))
    if job.teacher:
        tables.append(seen_by_bundle(project, job.teacher, f"the teacher {job.settings.teacher}"))
    return pl.concat([STORED_SEEN.to_frame(), *tables], how="diagonal").unique(maintain_order=True)


def _data_tags(job: Job, seen: pl.DataFrame) -> dict[str, str]:
    """Return the tags on the unlabelled images, and on the models whose images are missing from `seen`."""
    tags = unlabelled_tags(str(job.settings.unlabelled), job.unlabelled.images) if job.unlabelled else {}
    if unknown := unlisted_models(seen):
        tags[UNLISTED_TAG] = format_list(unknown)[:MOST_TAG_CHARACTERS]
    return tags


def _trained_on(job: Job) -> str:
    """Describe the images that the model learns from, after sampling and `train.only`."""
    boxes = format_list((f"{count:,} {name}" for name, count in count_values(job.training.boxes["class"]).items()), 20)
    training_data = describe_training_data(job.settings.model_dump())
    return f"{len(job.training.images):,} images of {training_data}, with these labels: {boxes}"[:MOST_TAG_CHARACTERS]


def _run_record(project: ProjectPaths, job: Job, tags: Mapping[str, str]) -> RunRecord:
    """Return the job's record for MLflow. It is kept with the checkpoint, so that a resumed run is the same run."""
    path = job.folder / "run.json"
    if not path.is_file():
        write_json(path, _new_run_record(project, job, tags).model_dump())
    return RunRecord.parse(read_json(path), path)


def _new_run_record(project: ProjectPaths, job: Job, tags: Mapping[str, str]) -> RunRecord:
    """Return the id, name, parameters and tags of a new MLflow run for this training."""
    has_synthetic_teacher = job.parent_tags.get(TEACHER_SYNTHETIC_TAG) == "true"
    all_tags = {
        "data_sha256": job.data_hash,
        "synthetic_data": str(job.dataset.info.synthetic or has_synthetic_teacher).lower(),
        "trained_on": _trained_on(job),
        "checkpoint": job.folder.name,
        "mlflow.source.git.commit": project.commit,
        "mlflow.source.name": "threatscope",
        **job.parent_tags,
        **(job.pretrained_source.tags if job.pretrained_source else {}),
        **tags,
    }
    # A study's runs differ by their labels. A model's run gets its version's name when it is registered.
    is_in_study = "/" in job.label
    return RunRecord(
        id=uuid.uuid4().hex,
        name=job.label if is_in_study else f"{job.label}, {time.strftime('%Y-%m-%d %H:%M:%S')}",
        started_ms=round(1000 * time.time()),
        params=_run_parameters(job),
        tags={name: value for name, value in all_tags.items() if value},
    )


def _run_parameters(job: Job) -> dict[str, str]:
    """Return the settings as one flat table. What the recipe made of a setting takes the place of what was given."""
    plan = job.plan.model_dump()
    augmentation = plan.pop("augmentation")
    parameters = {
        **job.settings.model_dump(exclude={"switches"}),
        **job.settings.architecture.model_dump(exclude={"code"}),
        "network": job.settings.network_name,
        "network_arguments": job.settings.architecture.arguments,
        **{f"{key}_sha256": sha256 for key, sha256 in job.part_hashes.items()},
        "teacher": job.parent_tags.get(TEACHER_TAG),
        "teacher_sha256": job.parent_tags.get(TEACHER_SHA256_TAG),
        **augmentation,
        **plan,
        **job.preprocessing.model_dump(),
    }
    return {name: str(value) for name, value in parameters.items() if value not in (None, {})}
