"""Checks a team's set-up from this machine, and says what to mend."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import httpx
from prefect import get_client
from prefect.settings import get_current_settings

from threatscope.config.params import Params, read_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import tracking_server
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.orchestration.bucket import REMOTE, Bucket
from threatscope.orchestration.events import HEARTBEAT_AUTOMATION
from threatscope.orchestration.git import refuse_unshared
from threatscope.orchestration.launch import NO_GPU
from threatscope.orchestration.setup import CPU_POOL, GPU_POOL, prefect_speaking
from threatscope.release.registry.runs import parent_run
from threatscope.release.registry.store import Store


class Finding(NamedTuple):
    part: str
    result: Literal["ok", "warning", "error"]
    message: str


class _Doubt(ThreatscopeError):
    """It works, but perhaps not as the team expects."""


def check(project: ProjectPaths, params: Params) -> Iterator[Finding]:
    parts: dict[str, Callable[[], str]] = {
        "git": lambda: _git(project),
        "remote": lambda: _remote(project),
        "tracking": lambda: _tracking(project, params),
        "prefect": lambda: _prefect(project),
        "cpu workers": lambda: format_list(_workers(CPU_POOL)),
        "gpu workers": _gpu_workers,
    }
    for part, work in parts.items():
        try:
            yield Finding(part, "ok", work())
        except ThreatscopeError as error:
            yield Finding(part, "warning" if isinstance(error, _Doubt) else "error", " ".join(str(error).split()))


def _git(project: ProjectPaths) -> str:
    origin = refuse_unshared(project)
    if Path(origin.url).is_dir():
        raise _Doubt(
            f"CPU workers clone {origin.url}. For those on other machines, give git an origin, and set up again."
        )
    return f"{origin.branch} is committed and pushed"


def _remote(project: ProjectPaths) -> str:
    if (bucket := Bucket.of(project, attempts=2)) is None:
        raise ThreatscopeError(f"DVC has no remote called {REMOTE}. Run `threatscope team setup`.")
    bucket.verify()
    bucket.write("jobs/check", b"")
    bucket.delete("jobs/check")
    if lacking := bucket.lacks(project):
        raise ThreatscopeError(f"{bucket.remote_url} lacks {lacking:,} of the project's files. Run `dvc push`.")
    return f"{bucket.remote_url} can be written, and has all the data"


def _tracking(project: ProjectPaths, params: Params) -> str:
    server, store = tracking_server(project, params.tracking), Store(project, params.tracking)
    with store.translate_errors(), tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "check.txt").write_text("MLflow can store artifacts.\n")
        parent_run(store, "team check", [Path(scratch) / "check.txt"])
    _refuse_open(f"{server}/api/2.0/mlflow/registered-models/search", "Start it with `--app-name basic-auth`.")
    return f"{server} takes runs and artifacts"


def _prefect(project: ProjectPaths) -> str:
    with prefect_speaking(), get_client(sync_client=True) as client:
        there = {(own.name, own.entrypoint) for own in client.read_deployments()}
        heartbeat = [own for own in client.read_automations_by_name(HEARTBEAT_AUTOMATION) if own.enabled]
    wanted = read_yaml(project.root / "prefect.yaml")["deployments"]
    missing = [own["entrypoint"] for own in wanted if (own["name"], own["entrypoint"]) not in there]
    if missing := missing + ["the automation that ends dead runs"] * (not heartbeat):
        raise ThreatscopeError(f"Prefect lacks {format_list(missing)}. Run `threatscope team setup`.")
    url = get_current_settings().api.url
    _refuse_open(f"{url}/admin/version", "Set PREFECT_SERVER_API_AUTH_STRING where it runs.")
    return f"{url} has the deployments and the heartbeat automation"


def _refuse_open(url: str, advice: str) -> None:
    if httpx.get(url).is_success:
        raise ThreatscopeError(f"The server answers calls without credentials. {advice}")


def _workers(pool: str) -> list[str]:
    with prefect_speaking(), get_client(sync_client=True) as client:
        if pool not in [own.name for own in client.read_work_pools()]:
            raise ThreatscopeError(f"There is no pool {pool}. Run `threatscope team setup`.")
        online = [own.name for own in client.read_workers_for_work_pool(pool) if own.status == "ONLINE"]
    if not online:
        raise ThreatscopeError(f"None is online. Run `threatscope team worker {pool}` on a machine for it.")
    return online


def _gpu_workers() -> str:
    online = _workers(GPU_POOL)
    if without := [name for name in online if NO_GPU in name]:
        raise _Doubt(
            f"{format_list(without)} will train on a CPU. Check `nvidia-smi` there, and start the worker again."
        )
    return format_list(online)
