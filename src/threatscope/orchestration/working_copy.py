"""The folder in which a flow works: the user's own, or under a deployment the worker's clone."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock
from prefect import get_run_logger
from prefect.runtime import deployment, flow_run
from prefect.settings import get_current_settings

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import tracking_server
from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.bucket import Bucket
from threatscope.orchestration.git import Origin, check_out, git, record
from threatscope.orchestration.pipeline import Pipeline
from threatscope.orchestration.processes import Commands
from threatscope.orchestration.workspace import use_shared_cache, workspace
from threatscope.pipeline.dvc import recorded_outputs
from threatscope.pipeline.project.transaction import undo_interrupted_add
from threatscope.pipeline.promotion.publishing import publish
from threatscope.release.audit_log.record import Record


@contextmanager
def working_copy(recording: bool = True) -> Iterator[Pipeline]:
    """A deployment's changes are pushed to the results branch, unless the block raises. A user's are theirs."""
    project = ProjectPaths.current()
    if not deployment.id:
        undo_interrupted_add(project)
        with FileLock(project.local / "flow.lock"):
            bucket = Bucket.of(project) if get_current_settings().api.url else None
            with _opened(project, bucket, {}) as pipeline:
                yield pipeline
        return

    origin = Origin.of(project.root)  # Prefect's clone, which lasts for this run only.
    project = ProjectPaths(workspace() / "projects" / hashlib.sha256(repr(origin).encode()).hexdigest()[:12])
    with FileLock(f"{project.root}.lock"):
        undo_interrupted_add(project)
        check_out(origin, project.root)
        use_shared_cache(project)
        tracking_server(project, load_params(project.params).tracking)
        if (bucket := Bucket.of(project)) is None:
            raise ThreatscopeError(f"{origin.branch} has no DVC remote for the team. Run `threatscope team setup`.")
        # A project that holds threatscope's own source runs that, not whatever the worker has installed.
        code = {"PYTHONPATH": str(project.root / "src")} if (project.root / "src" / "threatscope").is_dir() else {}
        with _opened(project, bucket, code) as pipeline:
            if outputs := recorded_outputs(project):
                pipeline.transfer("pull", "--force", *outputs)
            yield pipeline
            if recording:
                _publish_records(pipeline)
        if recording and record(origin, project.root, f"Record the {flow_run.flow_name} run {flow_run.name}"):
            get_run_logger().info("Recorded on the branch %s.", origin.results)


def _publish_records(pipeline: Pipeline) -> None:
    """So that the results branch and the bucket hold the record and its champions, whoever promoted them."""
    project = pipeline.project
    params = load_params(project.params)
    for name in params.models:
        model_record = Record(project, params.tracking, name)
        try:
            model_record.refresh()
            publish(model_record)
        except ThreatscopeError as error:  # The run's own results are still worth recording.
            get_run_logger().warning("The record of %s is not up to date in releases/. %s", name, error)
    if git(project.root, "status", "--porcelain", "--untracked-files=all", "--", f"{project.releases.name}/*.dvc"):
        pipeline.transfer("push")


@contextmanager
def _opened(project: ProjectPaths, bucket: Bucket | None, environment: dict[str, str]) -> Iterator[Pipeline]:
    if bucket:
        bucket.verify()
    commands = Commands(project.root, environment)
    try:
        yield Pipeline(project, bucket, commands)
    finally:
        commands.stop()
