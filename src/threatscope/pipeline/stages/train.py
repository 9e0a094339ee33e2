"""train: weights, from the last checkpoint if a run with the same inputs was cut short."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import polars as pl
from filelock import FileLock, Timeout

from threatscope.config.params import Params
from threatscope.config.paths import ModelFolders, ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.config.training import Train
from threatscope.core.errors import format_list
from threatscope.core.files import read_json, write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.splitting.seen_images import SEEN, read_seen
from threatscope.datasets.storage import Shards
from threatscope.datasets.summary import count_values
from threatscope.pipeline.pretrained_links import pretrained_weights_file
from threatscope.release.audit_log import history
from threatscope.release.audit_log.record import Record
from threatscope.release.lineage.parent_models import parent_tags, save_parent_weights
from threatscope.release.lineage.training_data import describe_training_data
from threatscope.release.registry.names import Reference
from threatscope.release.registry.runs import MOST_TAG_CHARACTERS, RunRecord, log_in_background
from threatscope.release.registry.store import Store
from threatscope.runtime.bundle import WEIGHTS
from threatscope.training.downloads import download_weights
from threatscope.training.job import Epoch, Job
from threatscope.training.run import train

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
    store = Store(project, tracking)
    run_job(store, job_for(store, folders.name, settings), folders.run, tags or {})


def job_for(store: Store, name: str, settings: Train) -> Job:
    project = store.project
    # Training never holds a test image, so no choice can depend on one.
    dataset = Dataset.load(project.derived(settings.dataset, settings.data)).where(pl.col("split") != "test")
    shards = Shards(project.derived(settings.dataset, settings.pixels))
    donor, tags = _donor(store, name, settings)
    return Job(
        settings,
        dataset,
        shards,
        project.checkpoints,
        donor,
        name,
        project.fingerprint("train").read_text(encoding="utf-8"),
        tags,
    )


def run_job(
    store: Store, job: Job, out: Path, tags: Mapping[str, str], on_epoch: Callable[[Epoch], None] | None = None
) -> RunRecord:
    with _alone(job):
        record = _record(store.project, job, tags)
        with log_in_background(store, record, job.history):
            trained = train(job, on_epoch)

        job.save_bundle(out, trained.weights)
        results = {"best_epoch": trained.best_epoch, "best_val_map50": trained.val_map50, "steps": trained.steps}
        record = record.model_copy(
            update={"results": results | ({"carried": trained.carried} if trained.carried else {})}
        )
        write_json(out / "run.json", record.model_dump())
        write_json(out / "history.json", trained.history)
        _seen(store.project, job).write_parquet(out / "seen.parquet")
        return record


def _donor(store: Store, name: str, settings: Train) -> tuple[Path | None, dict[str, str]]:
    """The file of the weights to start from, and the tags that name them if they are registered.

    A name is looked up now, and is no dependency of the stage. Else each promotion would call for a retraining.
    """
    if file := pretrained_weights_file(store.project, settings):
        return file, {}
    if settings.published_weights:
        return download_weights(settings.published_weights, settings.architecture), {}
    if not settings.registered_weights:
        return None, {}
    reference = Reference.parse(settings.registered_weights)
    record = Record(store.project, store.settings, reference.name, store.uri)
    entries = record.entries()
    if reference.name == name and reference.is_champion and history.champion(entries) is None:
        logger.info(f"{name}: it has no champion yet, so it starts from scratch")
        return None, {}
    version = record.versions.resolve(reference, entries)
    folder = store.project.parent_models / str(version)
    save_parent_weights(record.versions, version, folder)
    return folder / WEIGHTS, parent_tags(version)


@contextmanager
def _alone(job: Job) -> Iterator[None]:
    lock = FileLock(job.folder / "lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:  # A stage outlives a `dvc` that was killed.
        logger.info(f"{job.label}: another process is training this very model. Waiting for it.")
        held = lock.acquire()
    with held:
        yield


def _seen(project: ProjectPaths, job: Job) -> pl.DataFrame:
    """What a donor from this project has seen, its heir has seen too."""
    own = pl.concat([job.training.images, job.validation.images]).select(SEEN.names())
    donors = [job.pretrained.parent, project.model(job.pretrained.parent.name).run] if job.pretrained else []
    inherited = [read_seen(path) for donor in donors if (path := donor / "seen.parquet").is_file()]
    return pl.concat([own, *inherited]).unique(maintain_order=True)


def _trained_on(job: Job) -> str:
    """In words, the images that the model learns from, after sampling and `train.only`."""
    boxes = format_list((f"{count:,} {name}" for name, count in count_values(job.training.boxes["class"]).items()), 20)
    selection = describe_training_data(job.settings.model_dump())
    return f"{len(job.training.images):,} images of {selection}, with these labels: {boxes}"[:MOST_TAG_CHARACTERS]


def _record(project: ProjectPaths, job: Job, tags: Mapping[str, str]) -> RunRecord:
    """Kept with the checkpoint, so that a resumed run is the same run in MLflow."""
    path = job.folder / "run.json"
    if not path.is_file():
        plan = job.plan.model_dump()
        params = (
            job.settings.model_dump(exclude={"switches"})
            | job.settings.architecture.model_dump()
            | plan.pop("augmentation")
            | plan
        )
        facts = {
            "data_sha256": job.data_hash,
            "synthetic_data": str(job.dataset.info.synthetic).lower(),
            "trained_on": _trained_on(job),
            "checkpoint": job.folder.name,
            "mlflow.source.git.commit": project.commit,
            "mlflow.source.name": "threatscope",
        }
        record = RunRecord(
            id=uuid.uuid4().hex,
            # A study's runs differ by their labels. A model's get their version's name when they are registered.
            name=job.label if "/" in job.label else f"{job.label}, {time.strftime('%Y-%m-%d %H:%M:%S')}",
            started_ms=round(1000 * time.time()),
            params={
                name: str(value)
                for name, value in (params | job.preprocessing.model_dump()).items()
                if value not in (None, {})
            },
            tags={name: value for name, value in {**facts, **job.parent_tags, **tags}.items() if value},
        )
        write_json(path, record.model_dump())
    return RunRecord.parse(read_json(path), path)
