"""Has a worker run a stage, and another one if that worker dies."""

import threading
from collections.abc import Callable
from contextlib import suppress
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
from threatscope.orchestration.job_archive import Parcel

MOST_WORKERS = 4  # That may die on one stage. More would suggest that the stage kills them.
POLL_SECONDS = 0.5
PATIENCE = timedelta(minutes=30)  # A cloud needs some of it to start a machine.


def run_on(
    pool: str, parcel: Parcel, bucket: str, commit: str | None, log: Callable[[str], None], stopped: threading.Event
) -> None:
    parameters = {"bucket": bucket, "job": parcel.job, "stage": parcel.stage, "data": parcel.data, "commit": commit}
    tag = f"job:{parcel.job}"
    live = FlowRunFilter(tags={"all_": [tag]}, state={"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}})
    with get_client(sync_client=True) as client:
        for _ in range(MOST_WORKERS):
            try:
                # A flow that died may have left this very job running.
                run = next(iter(client.read_flow_runs(flow_run_filter=live)), None) or run_deployment(
                    f"stage/{pool}", parameters=parameters, flow_run_name=parcel.stage, tags=[tag], timeout=0
                )
            except ObjectNotFound:
                raise ThreatscopeError(
                    f"Prefect has no deployment stage/{pool}. Run `threatscope team setup`."
                ) from None
            log(f"Sent to the pool {pool}, as the flow run {run.id}, which has its log.")
            state = _final_state(client, run, stopped)
            if state.is_completed():
                return
            if not state.is_crashed():
                raise ThreatscopeError(f"{parcel.stage} ended as {state.name} on its worker. {state.message or ''}")
            log("Its worker died. The next will continue from the last checkpoint.")
    raise ThreatscopeError(f"{MOST_WORKERS} workers died on {parcel.stage}. See whether it exhausts their memory.")


def _final_state(client: Any, run: Any, stopped: threading.Event) -> Any:
    state, announced = run.state, False
    while not state.is_final():
        if stopped.wait(POLL_SECONDS):
            client.set_flow_run_state(run.id, Cancelling())
            raise ThreatscopeError(f"{run.name} was cancelled.")
        with suppress(httpx.TransportError):  # The worker goes on while Prefect restarts.
            state = client.read_flow_run(run.id).state
            overdue = datetime.now(UTC) - state.timestamp > PATIENCE
            if overdue and state.is_pending():  # It has sent no heartbeat yet, so none can be missed.
                client.set_flow_run_state(run.id, Crashed(message="A worker took it, and never started it."))
            elif overdue and state.is_scheduled() and not announced:
                announce(
                    f"{run.name} is waiting", f"No worker has been free for {run.name}. Run `threatscope team check`."
                )
                announced = True
    return state
