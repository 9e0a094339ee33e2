"""train: weights, from the last checkpoint if a run with the same inputs was cut short."""

import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

import polars as pl
import safetensors.torch
from filelock import FileLock, Timeout

from threatscope.config.params import load_params
from threatscope.config.tracking import Tracking
from threatscope.config.training import Train
from threatscope.data.dataset import Dataset
from threatscope.data.shards import Shards
from threatscope.files import read_json, write_json
from threatscope.inference.bundle import WEIGHTS, Bundle
from threatscope.progress import say
from threatscope.project.layout import ModelFolders, Project
from threatscope.project.stamps import code_hash, donor_file
from threatscope.registry.donors import save_as_donor
from threatscope.registry.runs import RunRecord, following
from threatscope.registry.store import Store
from threatscope.registry.versions import CHAMPION, aliases, resolve
from threatscope.training.downloads import downloaded
from threatscope.training.job import Epoch, Job
from threatscope.training.run import train


def job_for(project: Project, name: str, settings: Train) -> Job:
    # Training never holds a test image, so no choice can depend on one.
    dataset = Dataset.load(project.derived(settings.dataset, settings.data)).where(pl.col("split") != "test")
    shards = Shards(project.derived(settings.dataset, settings.pixels))
    return Job(
        settings, dataset, shards, project.checkpoints, _donor(project, name, settings), name, code_hash("train")
    )


def _donor(project: Project, name: str, settings: Train) -> Path | None:
    """An alias is looked up now, and is no dependency of the stage. Else each promotion would call for a retraining."""
    if file := donor_file(project, settings):
        return file
    if settings.published_weights:
        return downloaded(settings.published_weights)
    if not settings.registered_weights:
        return None
    store = Store(project, load_params(project.params).tracking)
    with store.speaking():
        if settings.weights == f"{name}@{CHAMPION}" and CHAMPION not in aliases(store, name):
            say(f"{name}: it has no champion yet, so it starts from scratch")
            return None
        version = resolve(store, settings.registered_weights)
        save_as_donor(store, version, folder := project.donors / str(version))
    return folder / WEIGHTS


def run(
    project: Project,
    folders: ModelFolders,
    settings: Train,
    tracking: Tracking,
    tags: Mapping[str, str] | None = None,
    on_epoch: Callable[[Epoch], None] | None = None,
) -> RunRecord:
    job = job_for(project, folders.name, settings)
    lock = FileLock(job.folder / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:  # A stage outlives a `dvc` that was killed.
        say(f"{job.label}: another process is training this very model. Waiting for it.")
        lock.acquire()
    try:
        record = _record(project, job, tags or {})
        with following(Store(project, tracking), record, job.history):
            trained = train(job, on_epoch)

        about = job.dataset.about
        Bundle.create(
            folders.run,
            safetensors.torch.save({name: tensor.contiguous() for name, tensor in trained.weights.items()}),
            network=settings.architecture,
            classes=about.classes,
            context=about.context,
            preprocessing=job.preprocessing,
            synthetic=about.synthetic,
        )
        results = {"best_epoch": trained.best_epoch, "best_val_map50": trained.val_map50, "steps": trained.steps}
        record = record.model_copy(
            update={"results": results | ({"carried": trained.carried} if trained.carried else {})}
        )
        write_json(folders.run / "run.json", record.model_dump())
        write_json(folders.run / "history.json", trained.history)
        seen = pl.concat([job.training.images, job.validation.images]).select("sha256", "group", "unit")
        # What a donor from this project has seen, its heir has seen too.
        donors = [job.donor.parent, project.model(job.donor.parent.name).run] if job.donor else []
        inherited = [
            pl.read_parquet(path, glob=False) for donor in donors if (path := donor / "seen.parquet").is_file()
        ]
        pl.concat([seen, *inherited]).unique(maintain_order=True).write_parquet(folders.run / "seen.parquet")
        return record
    finally:
        lock.release()


def _record(project: Project, job: Job, tags: Mapping[str, str]) -> RunRecord:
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
        registered = job.donor and job.donor.is_relative_to(project.donors)
        facts = {
            "donor": job.donor.parent.relative_to(project.donors).as_posix() if job.donor and registered else None,
            "data_sha256": job.data_hash,
            "synthetic_data": str(job.dataset.about.synthetic).lower(),
            "checkpoint": job.folder.name,
            "mlflow.source.git.commit": project.commit,
            "mlflow.source.name": "threatscope",
        }
        record = RunRecord(
            id=uuid.uuid4().hex,
            name=job.label,
            started_ms=round(1000 * time.time()),
            params={
                name: str(value)
                for name, value in (params | job.preprocessing.model_dump()).items()
                if value not in (None, {})
            },
            tags={name: value for name, value in {**facts, **tags}.items() if value},
        )
        write_json(path, record.model_dump())
    return RunRecord.parse(read_json(path), path)
