"""Starts a Prefect worker, with the telemetry off and its GPUs in its name."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from threatscope.core.errors import UsageError
from threatscope.orchestration.workspace import WORKSPACE, workspace
from threatscope.pipeline.dvc import stage_environment

NO_GPU = "no GPU"
CPU_RUNS = 8  # Flows that mostly wait: for a GPU, for their turn or for an approval.
_GPUS = "import torch; print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep=' + ')"


def become_worker(pool: str, folder: Path | None) -> NoReturn:
    if not os.environ.get("PREFECT_API_URL"):
        raise UsageError("PREFECT_API_URL is not set. Set it to the team's server, or start one with `team up`.")
    folder = folder.resolve() if folder else workspace()
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{socket.gethostname()} {folder.name}"
    if pool != "cpu":
        name += f" ({subprocess.check_output([sys.executable, '-c', _GPUS], text=True).strip() or NO_GPU})"
    options = ["--pool", pool, "--type", "process", "--name", re.sub("[/%&<>]", "-", name), "--install-policy", "never"]
    options += ["--limit", str(CPU_RUNS if pool == "cpu" else 1), "--no-create-pool-if-not-found"]
    environment = {"PREFECT_WORKER_QUERY_SECONDS": "1"} | stage_environment() | {WORKSPACE: str(folder)}
    os.chdir(folder)
    os.execve(sys.executable, [sys.executable, "-m", "prefect", "worker", "start", *options], environment)
