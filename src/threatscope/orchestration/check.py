"""`threatscope team check`: tries each part of a team's set-up from this machine, and says what to mend."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import httpx
from prefect import get_client

from threatscope.config.params import Params, read_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import tracking_server
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.orchestration.bucket import REMOTE, Bucket
from threatscope.orchestration.events import HEARTBEAT_AUTOMATION
from threatscope.orchestration.launch import NO_GPU
from threatscope.orchestration.origin import require_pushed
from threatscope.orchestration.prefect_server import CPU_POOL, GPU_POOL, require_prefect_url, translate_prefect_errors
from threatscope.release.registry.runs import parent_run
from threatscope.release.registry.store import Store

S3_ATTEMPTS = 2  # A check should report an outage, not wait for its end.


class Finding(NamedTuple):
    """The result of checking one part of the set-up. After an error, the message says what to do."""

    part: str
    result: Literal["ok", "warning", "error"]
    message: str


class _CheckWarning(ThreatscopeError):
    """A part works, but perhaps not as the team expects."""


def check_team(project: ProjectPaths, params: Params) -> Iterator[Finding]:
    """Yield a finding for git, the DVC remote, MLflow, Prefect and each pool's workers. No failure stops the rest."""
    # Each check returns what it found to be right, or raises an error.
    checks: dict[str, Callable[[], str]] = {
        "git": lambda: _check_git(project),
        "remote": lambda: _check_remote(project),
        "tracking": lambda: _check_mlflow(project, params),
        "prefect": lambda: _check_prefect(project),
        "cpu workers": lambda: format_list(_online_workers(CPU_POOL)),
        "gpu workers": _check_gpu_workers,
    }
    for part, check in checks.items():
        try:
            yield Finding(part, "ok", check())
        except ThreatscopeError as error:
            on_one_line = " ".join(str(error).split())
            yield Finding(part, "warning" if isinstance(error, _CheckWarning) else "error", on_one_line)


def _check_git(project: ProjectPaths) -> str:
    origin = require_pushed(project)
    if Path(origin.url).is_dir():
        raise _CheckWarning(
            f"CPU workers clone {origin.url}. For those on other machines, give git an origin, and set up again."
        )
    return f"{origin.branch} is committed and pushed"


def _check_remote(project: ProjectPaths) -> str:
    bucket = Bucket.from_project(project, S3_ATTEMPTS)
    if bucket is None:
        raise ThreatscopeError(f"DVC has no remote called {REMOTE}. Run `threatscope team setup`.")
    bucket.require_marker()
    bucket.write("jobs/check", b"")
    bucket.delete("jobs/check")
    if missing := bucket.count_missing_files(project):
        raise ThreatscopeError(f"{bucket.remote_url} lacks {missing:,} of the project's files. Run `dvc push`.")
    return f"{bucket.remote_url} can be written, and has all the data"


def _check_mlflow(project: ProjectPaths, params: Params) -> str:
    url = tracking_server(project, params.tracking)
    store = Store(project, params.tracking)
    with store.translate_errors(), tempfile.TemporaryDirectory() as scratch:
        artifact = Path(scratch) / "check.txt"
        artifact.write_text("MLflow can store artifacts.\n")
        parent_run(store, "team check", [artifact])
    _require_login(f"{url}/api/2.0/mlflow/registered-models/search", "Start it with `--app-name basic-auth`.")
    return f"{url} takes runs and artifacts"


def _check_prefect(project: ProjectPaths) -> str:
    with translate_prefect_errors(), get_client(sync_client=True) as client:
        deployed = {(deployment.name, deployment.entrypoint) for deployment in client.read_deployments()}
        automations = client.read_automations_by_name(HEARTBEAT_AUTOMATION)
    wanted = read_yaml(project.root / "prefect.yaml")["deployments"]
    missing = [entry["entrypoint"] for entry in wanted if (entry["name"], entry["entrypoint"]) not in deployed]
    if not any(automation.enabled for automation in automations):
        missing.append("the automation that ends dead runs")
    if missing:
        raise ThreatscopeError(f"Prefect lacks {format_list(missing)}. Run `threatscope team setup`.")
    url = require_prefect_url()
    _require_login(f"{url}/admin/version", "Set PREFECT_SERVER_API_AUTH_STRING where it runs.")
    return f"{url} has the deployments and the heartbeat automation"


def _require_login(url: str, advice: str) -> None:
    """Raise an error if the server answers this address without credentials."""
    if httpx.get(url).is_success:
        raise ThreatscopeError(f"The server answers calls without credentials. {advice}")


def _online_workers(pool: str) -> list[str]:
    """Return the names of the pool's online workers, or raise an error if it has none."""
    with translate_prefect_errors(), get_client(sync_client=True) as client:
        if pool not in [work_pool.name for work_pool in client.read_work_pools()]:
            raise ThreatscopeError(f"There is no pool {pool}. Run `threatscope team setup`.")
        online = [worker.name for worker in client.read_workers_for_work_pool(pool) if worker.status == "ONLINE"]
    if not online:
        raise ThreatscopeError(f"None is online. Run `threatscope team worker {pool}` on a machine for it.")
    return online


def _check_gpu_workers() -> str:
    online = _online_workers(GPU_POOL)
    if without_gpu := [name for name in online if NO_GPU in name]:
        raise _CheckWarning(
            f"{format_list(without_gpu)} will train on a CPU. Check `nvidia-smi` there, and start the worker again."
        )
    return format_list(online)
