"""The flow that a GPU worker runs: one stage, in an empty folder, with no git."""

import io
import shutil
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import orjson
from filelock import FileLock
from prefect import flow

from threatscope.config.paths import COMMIT_VARIABLE, ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically
from threatscope.orchestration.bucket import Bucket
from threatscope.orchestration.job_archive import CODE_FOLDER, JobKeys
from threatscope.orchestration.library_versions import require_senders_libraries
from threatscope.orchestration.lock_entries import read_lock_entry
from threatscope.orchestration.processes import CommandRunner
from threatscope.orchestration.run_log import log_to_flow_run
from threatscope.orchestration.workspace import use_shared_cache, workspace
from threatscope.pipeline.dvc import dvc_command

UPLOAD_SECONDS = 2  # How often the worker looks for a new checkpoint.
# In the order of upload. run.json is first, so that a worker that finds the checkpoint continues the same MLflow run.
_CHECKPOINT_FILES = ("run.json", "checkpoint.pt", "history.json")


@flow(name="stage", flow_run_name="{stage}")
def run_stage(bucket: str, job: str, stage: str, data: list[str], commit: str | None = None) -> None:
    """Run one stage of a pipeline, which another flow has sent here.

    The worker unpacks the archive of `job` from `bucket`, pulls `data`, runs `stage`, and pushes its outputs.
    `commit` is the git commit that the stage records. If the worker's libraries are not the sender's, the run fails
    before it pulls anything.
    """
    team_bucket = Bucket(bucket)
    keys = JobKeys(job)
    project = ProjectPaths(workspace() / "stage")
    # The stage runs the sender's threatscope, which comes in the archive, and not the worker's.
    environment = {"PYTHONPATH": str(project.root / CODE_FOLDER), COMMIT_VARIABLE: commit or ""}
    commands = CommandRunner(project.root, environment)
    with log_to_flow_run(), FileLock(workspace() / "stage.lock"), _scratch_folder(project.root):
        archive = team_bucket.read(keys.archive)
        if archive is None:
            raise ThreatscopeError(f"s3://{bucket} has no job {job}. This worker may be using another store.")
        zipfile.ZipFile(io.BytesIO(archive)).extractall(project.root)
        require_senders_libraries(project, stage)
        use_shared_cache(project)
        team_bucket.pull(commands, *data)
        _download_checkpoints(team_bucket, keys.checkpoints, project.checkpoints)
        with _upload_checkpoints(team_bucket, keys.checkpoints, project.checkpoints):
            commands.run(stage, dvc_command("repro", "--single-item", "--force", "--no-run-cache", stage))
            team_bucket.push(commands, stage)
            team_bucket.write(keys.result, orjson.dumps(read_lock_entry(project, stage)))
        team_bucket.delete(keys.work)


@contextmanager
def _scratch_folder(folder: Path) -> Iterator[None]:
    """Delete `folder` after the block, and also before it, because a killed run may have left it."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _download_checkpoints(bucket: Bucket, prefix: str, folder: Path) -> None:
    """Fetch the checkpoints that an earlier worker left under `prefix`. Each training has a subfolder of `folder`."""
    for key in bucket.keys(prefix):
        training, file_name = Path(key).parts[-2:]
        if not training.isalnum() or file_name not in _CHECKPOINT_FILES:
            continue
        if content := bucket.read(key):
            write_atomically(folder / training / file_name, content)


@contextmanager
def _upload_checkpoints(bucket: Bucket, prefix: str, folder: Path) -> Iterator[None]:
    """During the block, copy each checkpoint that is written in `folder` to the bucket, from a thread."""
    uploaded_mtimes = {path: path.stat().st_mtime_ns for path in folder.glob("*/*")}
    block_ended = threading.Event()

    def upload_changes() -> None:
        for file_name in _CHECKPOINT_FILES:
            for path in folder.glob(f"*/{file_name}"):
                mtime = path.stat().st_mtime_ns
                if uploaded_mtimes.get(path) != mtime:
                    bucket.write(prefix + path.relative_to(folder).as_posix(), path.read_bytes())
                    uploaded_mtimes[path] = mtime

    def keep_uploading() -> None:
        while not block_ended.wait(UPLOAD_SECONDS):
            with suppress(ThreatscopeError, FileNotFoundError):  # Training goes on, and the next round tries again.
                upload_changes()

    thread = threading.Thread(target=keep_uploading, daemon=True)
    thread.start()
    try:
        yield
    finally:
        block_ended.set()
    # After a success the checkpoints are deleted, so no upload may follow. A failure does not wait for a slow store.
    thread.join()
