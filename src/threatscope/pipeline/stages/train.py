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
from threatscope.datasets.splitting.seen_images import SEEN, read_seen
from threatscope.datasets.storage import Shards
from threatscope.datasets.summary import count_values
from threatscope.pipeline.pretrained_links import backbone_file, weights_file
from threatscope.pipeline.user_parts import parts_fingerprint
from threatscope.release.audit_log import history
from threatscope.release.audit_log.record import Record
from threatscope.release.lineage.parent_models import parent_tags, save_parent_weights
from threatscope.release.lineage.training_data import describe_training_data
from threatscope.release.registry.names import Reference
from threatscope.release.registry.runs import MOST_TAG_CHARACTERS, RunRecord, log_in_background
from threatscope.release.registry.store import Store
from threatscope.runtime.bundle import WEIGHTS
from threatscope.training.job import Epoch, Job
from threatscope.training.run import train
from threatscope.training.starting_point import find_starting_point

logger = logging.getLogger(__name__)

SETTINGS = (Train,)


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
    """Gather all that a training needs: its data without the test split, its pretrained weights and its fingerprint."""
    project = store.project
    locate_parts(settings, project.root, f"{name}: train")
    # Training never holds a test image, so no choice can depend on one.
    dataset = Dataset.load(project.derived(settings.dataset, settings.data)).where(pl.col("split") != "test")
    shards = Shards(project.derived(settings.dataset, settings.pixels))
    weights, tags = _pretrained_weights(store, name, settings)
    backbone = None if weights else backbone_file(project, settings)
    settings, pretrained, source = find_starting_point(settings, weights, backbone)
    fingerprint = project.fingerprint("train").read_text(encoding="utf-8") + parts_fingerprint(settings).decode()
    return Job(
        settings, dataset, shards, project.checkpoints, pretrained, name, fingerprint, tags, pretrained_source=source
    )


def run_job(
    store: Store, job: Job, out: Path, tags: Mapping[str, str], on_epoch: Callable[[Epoch], None] | None = None
) -> RunRecord:
    """Train or resume a job while logging it to MLflow, write its outputs into `out`, and return its record.

    `on_epoch` gets each epoch's figures, and may raise to stop the training.
    """
    with _training_lock(job):
        record = _run_record(store.project, job, tags)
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
        record = record.model_copy(update={"results": results})
        write_json(out / "run.json", record.model_dump())
        write_json(out / "history.json", trained.history)
        _seen_images(store.project, job).write_parquet(out / "seen.parquet")
        return record


def _pretrained_weights(store: Store, name: str, settings: Train) -> tuple[Path | None, dict[str, str]]:
    """Return the file of `train.weights` unless it is a download, and its tags if it is a registered version.

    A registered name is looked up here, and is no dependency of the stage. Otherwise each promotion would retrain.
    """
    if file := weights_file(store.project, settings):
        return file, {}
    if not settings.registered_weights:
        return None, {}
    reference = Reference.parse(settings.registered_weights)
    record = Record(store.project, store.settings, reference.name, store.uri)
    entries = record.entries()
    if reference.name == name and reference.is_champion and history.champion(entries) is None:
        logger.info(f"{name}: it has no champion yet, so it starts from {settings.backbone or 'scratch'}")
        return None, {}
    version = record.versions.resolve(reference, entries)
    folder = store.project.parent_models / str(version)
    save_parent_weights(record.versions, version, folder)
    return folder / WEIGHTS, parent_tags(version)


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
    """Return the images that the model has seen, with those that its parent model saw if that is known."""
    tables = [pl.concat([job.training.images, job.validation.images]).select(SEEN.names())]
    if job.pretrained:
        # The list lies beside the weights, or else in the run of the model whose bundle holds them.
        parent_folder = job.pretrained.parent
        for folder in (parent_folder, project.model(parent_folder.name).run):
            if (folder / "seen.parquet").is_file():
                tables.append(read_seen(folder / "seen.parquet"))
    return pl.concat(tables).unique(maintain_order=True)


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
    all_tags = {
        "data_sha256": job.data_hash,
        "synthetic_data": str(job.dataset.info.synthetic).lower(),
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
        **augmentation,
        **plan,
        **job.preprocessing.model_dump(),
    }
    return {name: str(value) for name, value in parameters.items() if value not in (None, {})}
