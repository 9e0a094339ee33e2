"""Walks DVC's graph inside a flow, a task for each stage. The graph is read, never restated."""

import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any

import orjson
from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import wait
from prefect.utilities.annotations import quote

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.bucket import Bucket
from threatscope.orchestration.dispatch import run_on
from threatscope.orchestration.job_archive import Parcel, enter_in_lock, lock_entry
from threatscope.orchestration.processes import Commands
from threatscope.orchestration.summary import summarise
from threatscope.pipeline.dvc import StageNode, dvc_command, is_stale, stage_graph
from threatscope.release.registry.store_identity import forget_other_store


class Pipeline:
    """With a bucket, a stage that names a pool runs there. The others run here, one at a time: each uses all cores."""

    def __init__(self, project: ProjectPaths, bucket: Bucket | None, commands: Commands) -> None:
        self.project, self.bucket, self.commands = project, bucket, commands
        self._turn = threading.Lock()  # For the project's folder.
        self._unpushed = False

    def reproduce(self, targets: Sequence[str] = ()) -> list[str]:
        """The targets and all that they need, or the whole pipeline. Returns the stages that had to run."""
        steps, futures = stage_graph(self.project, targets), dict[str, Any]()
        for address in TopologicalSorter({name: step.after for name, step in steps.items()}).static_order():
            before = [futures[name] for name in steps[address].after]
            futures[address] = _stage.submit(quote(self), address, steps[address], wait_for=before)
        wait(list(futures.values()))
        # In this order, the first that is not done is one that failed, not one that waited for it.
        ran = [address for address, future in futures.items() if future.result() and address != "prepare"]
        if self._unpushed:
            self._push()
        return ran

    def threatscope(self, *arguments: str, fine: Sequence[int] = (0,)) -> str:
        command = [sys.executable, "-m", "threatscope", *arguments]
        return self.commands.run(f"threatscope {arguments[0]}", command, get_run_logger().info, fine)

    def json_of(self, *arguments: str) -> Any:
        """A refusal that still gives its result, as a failed gate does, is no failure of the flow."""
        said = self.threatscope(*arguments, "--json", fine=(0, 1))
        try:
            return orjson.loads(said.rpartition("\n")[2])
        except orjson.JSONDecodeError:
            raise ThreatscopeError(f"threatscope {arguments[0]} failed:\n{said}") from None

    def transfer(self, direction: str, *arguments: str) -> None:
        if self.bucket:
            self.bucket.transfer(self.commands, get_run_logger().info, direction, *arguments)

    def run(self, address: str, step: StageNode) -> bool:
        if address == "register":
            _notice_new_store(self.project)
        with self._turn:
            # `prepare` always runs: DVC cannot see that this is another installation, or another MLflow store.
            stale = address == "prepare" or is_stale(self.project, address)
            parcel = Parcel.of(self.project, address) if stale and step.pool and self.bucket else None
            if stale and not parcel:
                if address == "register":  # So that every registered version can be restored.
                    self._push()
                command = dvc_command("repro", "--single-item", *["--force"] * (address == "prepare"), address)
                self.commands.run(address, command, get_run_logger().info)
                self._unpushed |= address not in ("prepare", "register")  # These two have nothing for the remote.
        if parcel and step.pool and self.bucket:
            self._elsewhere(parcel, step.pool, self.bucket)
        if not stale:
            get_run_logger().info("Nothing has changed.")
        if not address.endswith(".dvc"):
            with self._turn:
                entry = lock_entry(self.project, address)
            summarise(self.project, address, entry)
        return stale

    def _push(self) -> None:
        self.transfer("push")
        self._unpushed = False

    def _elsewhere(self, parcel: Parcel, pool: str, bucket: Bucket) -> None:
        result = f"jobs/{parcel.job}/result.json"
        if bucket.read(result) is None:
            with self._turn:
                self.transfer("push", *parcel.data)
                bucket.write(f"jobs/{parcel.job}/work/parcel.zip", parcel.zipped())
            run_on(pool, parcel, bucket.name, self.project.commit, get_run_logger().info, self.commands.stopped)
        if (entry := bucket.read(result)) is None:
            raise ThreatscopeError(f"{parcel.stage} left no result in s3://{bucket.name}. Run the flow again.")
        with self._turn:
            enter_in_lock(self.project, parcel.stage, orjson.loads(entry))
            try:
                self.transfer("pull", "--force", parcel.stage)
            except ThreatscopeError:
                if not self.commands.stopped.is_set() and bucket.lacks(self.project, parcel.stage):
                    bucket.delete(result)  # Its files are gone, so the next run must make them again.
                raise


def _notice_new_store(project: ProjectPaths) -> None:
    """A server that was emptied has its old address."""
    from threatscope.release.registry.store import Store

    store = Store(project, load_params(project.params).tracking)
    with suppress(ThreatscopeError), store.translate_errors():  # `register` is more patient.
        forget_other_store(project, store.uri, store.identity())


@task(name="stage", task_run_name="{address}", cache_policy=NO_CACHE)  # DVC decides what needs to run.
def _stage(pipeline: Pipeline, address: str, step: StageNode) -> bool:
    return pipeline.run(address, step)
