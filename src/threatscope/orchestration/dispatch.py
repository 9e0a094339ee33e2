"""Sends a stage to a pool of workers and waits for it. If its worker dies, the stage is sent again."""

import logging
import threading
from datetime import UTC, datetime, timedelta
from typing import Any

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling, Crashed

from threatscope.core.errors import ThreatscopeError
from threatscope.orchestration.events import announce
from threatscope.orchestration.job_archive import JobArchive

logger = logging.getLogger(__name__)

MOST_DEAD_WORKERS = 4  # If this many die on one stage, it is probably the stage that kills them.
POLL_SECONDS = 0.5
START_TIMEOUT = timedelta(minutes=30)  # It is long because a cloud may have to start a machine first.


def run_on_pool(pool: str, archive: JobArchive, bucket_name: str, commit: str | None, stopped: threading.Event) -> None:
    """Have a worker of `pool` run the archive's stage, and return once it has succeeded.

    The archive and its data must be in the bucket. `commit` is the git commit that the training records. Setting
    `stopped` cancels the worker's run.
    """
    with get_client(sync_client=True) as client:
        for _ in range(MOST_DEAD_WORKERS):
            # A flow that died may have left this very job running.
            run = _find_live_run(client, archive) or _submit(pool, archive, bucket_name, commit)
            logger.info(f"Sent to the pool {pool}, as the flow run {run.id}, which has its log.")
            state = wait_for_final_state(client, run, stopped)
            if state.is_completed():
                return
            if not state.is_crashed():
                raise ThreatscopeError(f"{archive.stage} ended as {state.name} on its worker. {state.message or ''}")
            logger.info("Its worker died. The next will continue from the last checkpoint.")
    raise ThreatscopeError(
        f"{MOST_DEAD_WORKERS} workers died on {archive.stage}. See whether it exhausts their memory."
    )


def wait_for_final_state(client: Any, run: Any, stopped: threading.Event) -> Any:
    """Poll a flow run until it has ended, and return its state. An outage of Prefect only prolongs the wait."""
    state = run.state
    has_announced_wait = False
    while not state.is_final():
        if stopped.wait(POLL_SECONDS):
            client.set_flow_run_state(run.id, Cancelling())
            raise ThreatscopeError(f"{run.name} was cancelled.")
        try:
            state = client.read_flow_run(run.id).state
            is_overdue = datetime.now(UTC) - state.timestamp > START_TIMEOUT
            if is_overdue and state.is_pending():
                # A pending run has sent no heartbeat yet, so the heartbeat automation would never end it.
                client.set_flow_run_state(run.id, Crashed(message="A worker took it, and never started it."))
            elif is_overdue and state.is_scheduled() and not has_announced_wait:
                advice = f"No worker has been free for {run.name}. Run `threatscope team check`."
                announce(f"{run.name} is waiting", advice)
                has_announced_wait = True
        except httpx.HTTPError as error:
            if not _is_outage(error):
                raise
    return state


def _is_outage(error: httpx.HTTPError) -> bool:
    """Return whether the server is down. Behind a proxy, that shows as a status such as 502."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error
    return isinstance(error, httpx.TransportError)


def _job_tag(archive: JobArchive) -> str:
    return f"job:{archive.job_id}"


def _find_live_run(client: Any, archive: JobArchive) -> Any:
    """Return a flow run of this job that has not ended, or None."""
    live = {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}
    runs = client.read_flow_runs(flow_run_filter=FlowRunFilter(tags={"all_": [_job_tag(archive)]}, state=live))
    return runs[0] if runs else None


def _submit(pool: str, archive: JobArchive, bucket_name: str, commit: str | None) -> Any:
    """Create a run of the flow `run_stage` on the pool, and return it without waiting."""
    parameters = {
        "bucket": bucket_name,
        "job": archive.job_id,
        "stage": archive.stage,
        "data": archive.data,
        "commit": commit,
    }
    try:
        return run_deployment(
            f"stage/{pool}", parameters=parameters, flow_run_name=archive.stage, tags=[_job_tag(archive)], timeout=0
        )
    except ObjectNotFound:
        raise ThreatscopeError(f"Prefect has no deployment stage/{pool}. Run `threatscope team setup`.") from None
