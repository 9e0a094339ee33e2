"""The DVC pipeline as a Prefect flow, with a task for each stage. The graph is read from DVC, never restated.

python flows/pipeline.py [STAGE ...]
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from graphlib import TopologicalSorter
from pathlib import Path

# First, because importing threatscope turns off Prefect's telemetry.
from threatscope.errors import ThreatscopeError, listing
from threatscope.project.layout import Project
from threatscope.project.pipeline import dvc_command, graph, stage_environment

# isort: split

# Without a server Prefect starts one of its own, which takes longer than its default allows on a busy machine.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.task_runners import ThreadPoolTaskRunner


@task(task_run_name="{stage}", cache_policy=NO_CACHE)  # DVC decides what needs to run.
def reproduce(root: Path, stage: str) -> None:
    command = dvc_command("repro", "--single-item", stage)
    with subprocess.Popen(
        command, cwd=root, env=stage_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in filter(None, map(str.rstrip, process.stdout or ())):
            get_run_logger().info("%s", line)
    if process.returncode:
        raise ThreatscopeError(f"The stage {stage} failed. Its log says why.")


def needed(stages: dict[str, list[str]], targets: Iterable[str]) -> dict[str, list[str]]:
    """The targets and all that they wait for."""
    kept, waiting = {}, list(targets)
    while waiting:
        if (stage := waiting.pop()) not in stages:
            raise ThreatscopeError(f"There is no stage {stage!r}. The stages are {listing(stages, 50)}.")
        if stage not in kept:
            kept[stage] = stages[stage]
            waiting += stages[stage]
    return kept


# One stage at a time: each uses all of the machine's cores.
@flow(name="threatscope-pipeline", task_runner=ThreadPoolTaskRunner(max_workers=1))
def pipeline(targets: list[str] | None = None) -> None:
    project = Project.here()
    stages = graph(project)
    stages = needed(stages, targets or stages)
    tasks: dict[str, object] = {}
    for stage in TopologicalSorter(stages).static_order():
        tasks[stage] = reproduce.submit(project.root, stage, wait_for=[tasks[before] for before in stages[stage]])
    for future in tasks.values():
        future.result()  # type: ignore[attr-defined]


if __name__ == "__main__":
    try:
        pipeline(sys.argv[1:])
    except ThreatscopeError as error:
        sys.exit(str(error))
