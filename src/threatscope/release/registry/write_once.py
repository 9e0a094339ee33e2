"""Uses the parameters of MLflow runs as write-once storage. `audit_log.mlflow_copy` keeps the record in it.

A parameter is the one thing in MLflow that cannot be changed once it is set. So of two writers who set the same one,
only the first succeeds, on SQLite and on a server alike.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from mlflow.entities import LifecycleStage, Param, ViewType
from mlflow.exceptions import MlflowException

from threatscope.release.registry.store import Store, is_missing, now_ms

MAX_VALUE_CHARACTERS = 6000  # The most that a parameter holds.
WAIT_SECONDS = 10.0  # How long to wait for the process that created an experiment to create its first run.
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class ParameterRun:
    """A run and its parameters, as they were when it was read."""

    id: str
    experiment_id: str
    started_ms: int
    is_deleted: bool  # Deleting a run in the UI only hides it: it can still be read, and restored.
    params: dict[str, str]


def find_first_run(store: Store, experiment_name: str) -> ParameterRun | None:
    """Return the run of an experiment that started first, even if it is deleted. This only reads."""
    experiment = store.client.get_experiment_by_name(experiment_name)
    if experiment is None:
        return None
    runs = store.client.search_runs(
        [experiment.experiment_id], run_view_type=ViewType.ALL, max_results=1, order_by=["start_time ASC"]
    )
    if not runs:
        return None
    info = runs[0].info
    is_deleted = info.lifecycle_stage == LifecycleStage.DELETED
    return ParameterRun(info.run_id, info.experiment_id, info.start_time, is_deleted, runs[0].data.params)


def ensure_first_run(store: Store, experiment_name: str, run_name: str) -> ParameterRun:
    """Return the first run of an experiment, ready to be written to. Both are created or restored as needed.

    Experiments' names are unique, and runs' are not. So whoever creates the experiment creates the run, and others
    wait for it. They create it themselves only if that process seems to have died.
    """
    client = store.client
    experiment, was_created_here = store.experiment(experiment_name)
    deadline = time.monotonic() + (0 if was_created_here else WAIT_SECONDS)
    while (run := find_first_run(store, experiment_name)) is None:
        if time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        else:
            client.set_terminated(client.create_run(experiment.experiment_id, run_name=run_name).info.run_id)
    if run.is_deleted:
        client.restore_run(run.id)
    return run


def create_run_after(store: Store, first_run: ParameterRun, run_name: str) -> str:
    """Create another run in the experiment of `first_run`, and return its id.

    It is dated after `first_run` whatever this machine's clock says, so that it never takes that run's place.
    """
    started_ms = max(now_ms(), first_run.started_ms + 1)
    run_id = store.client.create_run(first_run.experiment_id, started_ms, run_name=run_name).info.run_id
    store.client.set_terminated(run_id)
    return run_id


def read_params(store: Store, run_id: str) -> dict[str, str] | None:
    """Return a run's parameters, or None if the store has no such run."""
    try:
        return store.client.get_run(run_id).data.params
    except MlflowException as error:
        if is_missing(error):
            return None
        raise


def set_params(store: Store, run_id: str, values: Mapping[str, str]) -> bool:
    """Set parameters, and return whether they now have these values. False means that another writer came first."""
    try:
        store.client.log_batch(run_id, params=[Param(key, value) for key, value in values.items()], synchronous=True)
    except MlflowException:
        # MLflow has no error code for a lost race alone, so what is stored has to tell.
        stored = store.client.get_run(run_id).data.params
        if any(key in stored and stored[key] != value for key, value in values.items()):
            return False
        if any(key not in stored for key in values):
            raise
    return True


def set_params_even_if_deleted(store: Store, run_id: str, values: Mapping[str, str]) -> None:
    """Set parameters, and restore the run first if that fails because someone has deleted it."""
    try:
        set_params(store, run_id, values)
    except MlflowException:
        if store.client.get_run(run_id).info.lifecycle_stage == LifecycleStage.ACTIVE:
            raise
        store.client.restore_run(run_id)
        set_params(store, run_id, values)
