"""`threatscope team worker`: starts a Prefect worker, with telemetry off and with its GPUs in its name."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from threatscope.core.errors import UsageError
from threatscope.orchestration.workspace import WORKSPACE_VARIABLE, workspace
from threatscope.pipeline.dvc import stage_environment

NO_GPU = "no GPU"  # `team check` warns of a GPU worker that has this in its name.
CPU_WORKER_RUNS = 8  # Flows at a time. They mostly wait: for a GPU, for their turn or for an approval.
_LIST_GPUS = "import torch; print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep=' + ')"


def become_worker(pool: str, folder: Path | None) -> NoReturn:
    """Replace this process with a worker for the pool `cpu` or `gpu`, which keeps its files in `folder`."""
    if not os.environ.get("PREFECT_API_URL"):
        raise UsageError("PREFECT_API_URL is not set. Set it to the team's server, or start one with `team up`.")
    folder = folder.resolve() if folder else workspace()
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{socket.gethostname()} {folder.name}"
    if pool == "cpu":
        runs_at_a_time = CPU_WORKER_RUNS
    else:
        runs_at_a_time = 1
        name += f" ({_gpu_names() or NO_GPU})"
    name = re.sub("[/%&<>]", "-", name)  # Prefect allows none of these in a name.

    command = [sys.executable, "-m", "prefect", "worker", "start", "--pool", pool, "--type", "process", "--name", name]
    command += ["--limit", str(runs_at_a_time), "--install-policy", "never", "--no-create-pool-if-not-found"]
    environment = stage_environment() | {WORKSPACE_VARIABLE: str(folder)}
    environment.setdefault("PREFECT_WORKER_QUERY_SECONDS", "1")
    os.chdir(folder)
    os.execve(sys.executable, command, environment)


def _gpu_names() -> str:
    """Return the names of the GPUs that torch can use, joined by ` + `, or an empty string."""
    return subprocess.check_output([sys.executable, "-c", _LIST_GPUS], text=True).strip()
