"""Runs a DVC pipeline inside a Prefect flow, with a task for each stage."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import orjson
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import wait
from prefect.utilities.annotations import quote

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.bucket import Bucket
from threatscope.orchestration.dispatch import run_on_pool
from threatscope.orchestration.graph import Stage, stages_in_order
from threatscope.orchestration.job_archive import JobArchive, JobKeys
from threatscope.orchestration.lock_entries import read_lock_entry, write_lock_entry
from threatscope.orchestration.processes import CommandRunner
from threatscope.orchestration.summary import show_stage_summary
from threatscope.pipeline.dvc import dvc_command, is_stale

logger = logging.getLogger(__name__)


class StageRunner:
    """Runs the stale stages of one project.

    With the team's `bucket`, a stage that names a pool runs on a worker, and several can do so at once. All other
    stages run on this machine, one at a time, because each uses every core.
    """

    def __init__(self, project: ProjectPaths, bucket: Bucket | None, commands: CommandRunner) -> None:
        self.project = project
        self.bucket = bucket
        self.commands = commands
        self._project_lock = threading.Lock()  # DVC lets one command at a time work in the project's folder.
        self._has_unpushed_outputs = False

    def reproduce(self, targets: Sequence[str] = ()) -> list[str]:
        """Bring the targets, by default all stages, up to date. Return the addresses of the stages that were stale."""
        futures: dict[str, Any] = {}
        for stage in stages_in_order(self.project, targets):
            upstream = [futures[address] for address in stage.upstream]
            # Without `quote`, Prefect would search the arguments for futures, and copy them.
            futures[stage.address] = _stage_task.submit(quote(self), stage.address, quote(stage), wait_for=upstream)
        wait(list(futures.values()))
        # In the graph's order, the first error is that of a stage that failed, not of one that waited for it.
        stale = [address for address, future in futures.items() if future.result()]
        if self._has_unpushed_outputs:
            self.push()
        return stale

    def push(self) -> None:
        """Send all of the project's data to the team's bucket, if there is one."""
        if self.bucket:
            self.bucket.push(self.commands)
        self._has_unpushed_outputs = False

    def run_stage(self, stage: Stage) -> bool:
        """Bring one stage up to date, and show its summary. Return whether it was stale."""
        if stage.always:
            self._run_locally(stage)
            was_stale = False
        else:
            was_stale = self._run_if_stale(stage)
        if stage.has_command:
            with self._project_lock:
                entry = read_lock_entry(self.project, stage.address)
            show_stage_summary(self.project, stage.address, entry)
        return was_stale

    def _run_if_stale(self, stage: Stage) -> bool:
        if stage.publishes:
            _notice_new_mlflow_store(self.project)
        with self._project_lock:
            if not is_stale(self.project, stage.address):
                logger.info("Nothing has changed.")
                return False
            # The archive is listed in the same turn, so that a training does not wait behind the local stages.
            archive = JobArchive.for_stage(self.project, stage.address) if stage.pool and self.bucket else None
        if archive and stage.pool and self.bucket:
            self._run_on_worker(archive, stage.pool, self.bucket)
        else:
            self._run_locally(stage)
        return True

    def _run_locally(self, stage: Stage) -> None:
        options = ["--single-item", "--force"] if stage.always else ["--single-item"]
        with self._project_lock:
            if stage.publishes:  # Every registered version must be restorable from the remote.
                self.push()
            self.commands.run(stage.address, dvc_command("repro", *options, stage.address))
            if stage.has_cached_outputs:
                self._has_unpushed_outputs = True

    def _run_on_worker(self, archive: JobArchive, pool: str, bucket: Bucket) -> None:
        """Have a worker run the stage, unless the bucket has its result from an earlier run. Then fetch the outputs."""
        keys = JobKeys(archive.job_id)
        if bucket.read(keys.result) is None:
            with self._project_lock:
                bucket.push(self.commands, *archive.data)
                bucket.write(keys.archive, archive.to_zip())
            run_on_pool(pool, archive, bucket.name, self.project.commit, self.commands.stopped)
        result = bucket.read(keys.result)
        if result is None:
            raise ThreatscopeError(f"{archive.stage} left no result in s3://{bucket.name}. Run the flow again.")
        with self._project_lock:
            write_lock_entry(self.project, archive.stage, orjson.loads(result))
            try:
                bucket.pull(self.commands, "--force", archive.stage)
            except ThreatscopeError:
                if not self.commands.stopped.is_set() and bucket.count_missing_files(self.project, archive.stage):
                    bucket.delete(keys.result)  # The result's files are gone, so the next run must make them again.
                raise


def _notice_new_mlflow_store(project: ProjectPaths) -> None:
    """Make `register` stale if MLflow was emptied. DVC cannot see that, because the server keeps its address."""
    from threatscope.release.registry.store import Store
    from threatscope.release.registry.store_identity import forget_other_store

    store = Store(project, load_params(project.params).tracking)
    # An outage is left to the stage itself, which waits longer for its end.
    with suppress(ThreatscopeError), store.translate_errors():
        forget_other_store(project, store.uri, store.identity())


@task(name="stage", task_run_name="{address}", cache_policy=NO_CACHE)  # DVC, not Prefect, decides what needs to run.
def _stage_task(runner: StageRunner, address: str, stage: Stage) -> bool:
    return runner.run_stage(stage)
