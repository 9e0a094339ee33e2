"""Training runs in MLflow. Files are the truth and MLflow follows them, so an outage or a cache hit loses nothing."""

import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from threatscope.config.tracking import tracking_server
from threatscope.core.settings import Section
from threatscope.release.registry.store import Store

logger = logging.getLogger(__name__)

MOST_TAG_CHARACTERS = 4000
SYNC_SECONDS = 5
LAST_SYNC_SECONDS = 30
History = Sequence[Mapping[str, float]]


class RunRecord(Section):
    """Enough to make the run again in any store."""

    id: str
    name: str
    started_ms: int
    params: dict[str, str]
    tags: dict[str, str]
    results: dict[str, float] = {}


def sync_run(store: Store, record: RunRecord, history: History = (), status: str | None = None) -> str:
    """Find or create the record's run, log what it lacks, and return its id in this store."""
    client = store.client
    run = find_run(store, record.id) or client.create_run(
        store.experiment()[0].experiment_id, record.started_ms, {"threatscope.run": record.id}, record.name
    )
    logged = run.data.metrics.get("epoch", 0)
    metrics = [
        Metric(name, value, record.started_ms + round(1000 * epoch["seconds"]), int(epoch["epoch"]))
        for epoch in history
        if epoch["epoch"] > logged
        # `epoch` last, so that an epoch whose upload was cut short is sent again.
        for name, value in sorted(epoch.items(), key=lambda item: item[0] == "epoch")
    ]
    metrics += _changed(run.data.metrics, record.results)
    params = [Param(name, value) for name, value in record.params.items() if name not in run.data.params]
    tags = [RunTag(name, value) for name, value in record.tags.items() if run.data.tags.get(name) != value]
    if metrics or params or tags:
        client.log_batch(run.info.run_id, metrics, params, tags, synchronous=True)
    if status and run.info.status != status:
        ended = record.started_ms + round(1000 * history[-1]["seconds"]) if history else None
        if status == "RUNNING":
            client.update_run(run.info.run_id, status)
        else:
            client.set_terminated(run.info.run_id, status, ended)
    return run.info.run_id


def run_url(store: Store, record_id: str) -> str | None:
    """The run's address in a server's UI."""
    if store.database or not (run := find_run(store, record_id)):
        return None
    return f"{server_ui_url(store)}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"


def server_ui_url(store: Store) -> str:
    """The address of a server's UI. THREATSCOPE_MLFLOW_UI gives its name as browsers know it."""
    return os.environ.get("THREATSCOPE_MLFLOW_UI") or tracking_server(store.project, store.settings)


def runs_table_url(store: Store, ui: str) -> str:
    """The project's table of runs in the UI at the address `ui`. Its first page is about language models."""
    experiment = store.client.get_experiment_by_name(store.settings.experiment) or store.experiment()[0]
    return f"{ui}/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning"


def find_run(store: Store, record_id: str) -> Any:
    """The run of a `RunRecord` in this store, or None."""
    experiment = store.experiment()[0].experiment_id
    runs = store.client.search_runs([experiment], f"tags.`threatscope.run` = '{record_id}'", max_results=1)
    return runs[0] if runs else None


def parent_run(store: Store, name: str, files: Sequence[Path] = ()) -> str:
    """The run that a study's or a search's runs are grouped under."""
    identity = hashlib.sha256(name.encode()).hexdigest()
    run_id = sync_run(
        store,
        RunRecord(id=identity, name=name, started_ms=round(1000 * time.time()), params={}, tags={}),
        status="FINISHED",
    )
    for path in files:
        store.client.log_artifact(run_id, str(path))
    return run_id


def _changed(logged: Mapping[str, float], wanted: Mapping[str, float]) -> list[Metric]:
    now = round(1000 * time.time())
    return [Metric(name, value, now, 0) for name, value in wanted.items() if logged.get(name) != value]


def with_test_figures(record: RunRecord, figures: Mapping[str, Any]) -> RunRecord:
    results = {f"test_{name}": float(value) for name, value in figures.items() if type(value) in (int, float)}
    for scope in ("classes", "slices"):
        for place, entry in enumerate(figures[scope]):
            # Metric names refuse most punctuation, and two names may differ only in it.
            name = f"test_map50/{scope}/{re.sub(r'[^A-Za-z0-9_-]+', '_', entry['name'])[:100]}"
            if entry["map50"] is not None:
                results[f"{name}_{place}" if name in results else name] = entry["map50"]
    return record.model_copy(update={"results": record.results | results})


@contextmanager
def log_in_background(store: Store, record: RunRecord, history: Callable[[], History]) -> Iterator[None]:
    """Log a run's epochs as they appear, in the background, whatever becomes of the server."""
    ended, status, synced = threading.Event(), "RUNNING", None

    def follow() -> None:
        nonlocal synced
        warned = False
        while True:
            state = history(), status
            try:
                if state != synced:
                    sync_run(store, record, *state)
                synced, warned = state, False
            except Exception as error:  # No failure of tracking may end the training.
                if not warned:
                    logger.info(
                        f"{record.name}: MLflow does not answer ({type(error).__name__}). "
                        "Training goes on, and nothing is lost."
                    )
                warned = True
            if state[1] != "RUNNING":
                return
            ended.wait(SYNC_SECONDS)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
        status = "FINISHED"
    except BaseException as error:
        status = "FAILED" if isinstance(error, Exception) else "KILLED"
        raise
    finally:
        ended.set()
        thread.join(LAST_SYNC_SECONDS)
        if synced is None or synced[1] != status:
            logger.info(f"{record.name}: its run in MLflow is incomplete. The register stage will fill it in.")
