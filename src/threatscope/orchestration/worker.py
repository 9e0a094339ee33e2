"""The flow that runs one stage on a worker. It starts from an empty folder, and needs no git."""

import io
import shutil
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import orjson
from filelock import FileLock
from prefect import flow, get_run_logger

from threatscope.config.paths import COMMIT_VARIABLE, ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically
from threatscope.orchestration.bucket import Bucket
from threatscope.orchestration.job_archive import CODE, lock_entry
from threatscope.orchestration.processes import Commands
from threatscope.orchestration.workspace import use_shared_cache, workspace
from threatscope.pipeline.dvc import dvc_command

MIRROR_SECONDS = 2
# The run's identity first, so that whoever finds the checkpoint also continues the same MLflow run.
_CHECKPOINT = ("run.json", "checkpoint.pt", "history.json")


@flow(name="stage", flow_run_name="{stage}")
def run_stage(bucket: str, job: str, stage: str, data: list[str], commit: str | None = None) -> None:
    """One stage of a pipeline, which another flow has sent here."""
    store, project, log = Bucket(bucket), ProjectPaths(workspace() / "stage"), get_run_logger().info
    commands = Commands(project.root, {"PYTHONPATH": str(project.root / CODE), COMMIT_VARIABLE: commit or ""})
    with FileLock(workspace() / "stage.lock"), _emptied(project.root):
        if (parcel := store.read(f"jobs/{job}/work/parcel.zip")) is None:
            raise ThreatscopeError(f"s3://{bucket} has no job {job}. This worker may be using another store.")
        zipfile.ZipFile(io.BytesIO(parcel)).extractall(project.root)
        use_shared_cache(project)
        store.transfer(commands, log, "pull", *data)
        with _mirrored(project.checkpoints, store, f"jobs/{job}/work/checkpoints/"):
            commands.run(stage, dvc_command("repro", "--single-item", "--force", "--no-run-cache", stage), log)
            store.transfer(commands, log, "push", stage)
            store.write(f"jobs/{job}/result.json", orjson.dumps(lock_entry(project, stage)))
        store.delete(f"jobs/{job}/work/")


@contextmanager
def _emptied(folder: Path) -> Iterator[None]:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _mirrored(folder: Path, store: Bucket, prefix: str) -> Iterator[None]:
    """Fetch the checkpoints that a dead worker left, and keep the bucket's up to date with ours."""
    for key in store.keys(prefix):
        name, file = Path(key).parts[-2:]
        if name.isalnum() and file in _CHECKPOINT and (content := store.read(key)):
            write_atomically(folder / name / file, content)
    sent = {path: path.stat().st_mtime_ns for path in folder.glob("*/*")}
    ended = threading.Event()

    def mirror() -> None:
        while not ended.wait(MIRROR_SECONDS):
            with suppress(ThreatscopeError, FileNotFoundError):  # Training goes on, and the next round tries again.
                for path in (path for file in _CHECKPOINT for path in folder.glob(f"*/{file}")):
                    if sent.get(path) != (changed := path.stat().st_mtime_ns):
                        store.write(prefix + path.relative_to(folder).as_posix(), path.read_bytes())
                        sent[path] = changed

    thread = threading.Thread(target=mirror, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
    thread.join()
