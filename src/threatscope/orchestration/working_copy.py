"""Opens the folder in which a flow works: the user's own project, or under a deployment the worker's clone of it."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock
from prefect.runtime import deployment, flow_run
from prefect.settings import get_current_settings

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import tracking_server
from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.bucket import Bucket
from threatscope.orchestration.git import uncommitted_files
from threatscope.orchestration.origin import Origin
from threatscope.orchestration.processes import CommandRunner
from threatscope.orchestration.results_branch import check_out_results, push_results
from threatscope.orchestration.run_log import log_to_flow_run
from threatscope.orchestration.stage_runner import StageRunner
from threatscope.orchestration.workspace import use_shared_cache, workspace
from threatscope.pipeline.dvc import recorded_outputs
from threatscope.pipeline.project.transaction import undo_interrupted_add

logger = logging.getLogger(__name__)


@contextmanager
def open_working_copy(recording: bool) -> Iterator[StageRunner]:
    """Lock the flow's copy of the project for the block, and yield a runner for its stages.

    Under a deployment and with `recording`, the block's changes are pushed to the results branch, unless it raises.
    """
    project = ProjectPaths.current()
    if deployment.id:
        # The current folder is Prefect's clone, which lasts for this run only. It just tells where the project is.
        folder = _open_workers_clone(Origin.from_folder(project.root), recording)
    else:
        folder = _open_users_folder(project)
    with log_to_flow_run(), folder as runner:
        yield runner


@contextmanager
def _open_users_folder(project: ProjectPaths) -> Iterator[StageRunner]:
    undo_interrupted_add(project)
    with FileLock(project.local / "flow.lock"):
        # Without a Prefect server there are no workers, so every stage runs here.
        bucket = Bucket.from_project(project) if get_current_settings().api.url else None
        with _stage_runner(project, bucket, {}) as runner:
            yield runner


@contextmanager
def _open_workers_clone(origin: Origin, recording: bool) -> Iterator[StageRunner]:
    """The clone is kept between runs, with its data, so that a run fetches only what has changed."""
    project = ProjectPaths(workspace() / "projects" / hashlib.sha256(repr(origin).encode()).hexdigest()[:12])
    with FileLock(f"{project.root}.lock"):
        undo_interrupted_add(project)
        check_out_results(origin, project.root)
        use_shared_cache(project)
        tracking_server(project, load_params(project.params).tracking)  # This refuses a store that is no server.
        bucket = Bucket.from_project(project)
        if bucket is None:
            raise ThreatscopeError(f"{origin.branch} has no DVC remote for the team. Run `threatscope team setup`.")
        environment = {}
        if (project.root / "src" / "threatscope").is_dir():  # The stages run the project's own copy of threatscope.
            environment["PYTHONPATH"] = str(project.root / "src")

        with _stage_runner(project, bucket, environment) as runner:
            if outputs := recorded_outputs(project):
                bucket.pull(runner.commands, "--force", *outputs)
            yield runner
            if recording:
                _publish_records(runner)
        if recording and push_results(origin, project.root, f"Record the {flow_run.flow_name} run {flow_run.name}"):
            logger.info(f"Recorded on the branch {origin.results_branch}.")


@contextmanager
def _stage_runner(project: ProjectPaths, bucket: Bucket | None, environment: dict[str, str]) -> Iterator[StageRunner]:
    """Yield a runner whose processes all end with the block, also when the flow is cancelled."""
    if bucket:
        bucket.require_marker()
    commands = CommandRunner(project.root, environment)
    try:
        yield StageRunner(project, bucket, commands)
    finally:
        commands.stop()


def _publish_records(runner: StageRunner) -> None:
    """Put each model's record into releases/, and its champions into the bucket, whoever promoted them."""
    from threatscope.pipeline.promotion.publishing import publish
    from threatscope.release.audit_log.record import Record

    project = runner.project
    params = load_params(project.params)
    for name in params.models:
        record = Record(project, params.tracking, name)
        try:
            record.refresh()
            publish(record)
        except ThreatscopeError as error:  # The run's own results are still worth recording.
            logger.warning(f"The record of {name} is not up to date in releases/. {error}")
    if uncommitted_files(project.root, f"{project.releases.name}/*.dvc"):
        runner.push()
