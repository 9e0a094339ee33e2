"""Logs training runs to MLflow.

The files of a run are the truth and MLflow follows them, so an outage or a hit in DVC's cache loses nothing.
"""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, Run, RunTag

from threatscope.config.tracking import tracking_server
from threatscope.core.settings import Section
from threatscope.release.registry.names import Version
from threatscope.release.registry.store import Store, now_ms

logger = logging.getLogger(__name__)

MOST_TAG_CHARACTERS = 4000
SYNC_SECONDS = 5  # Between two looks at a training's history.
LAST_SYNC_SECONDS = 30  # How long a finished training waits for MLflow.
_ID_TAG = "threatscope.run"
_MAX_NAME_CHARACTERS = 100  # Of a class's or a slice's name, inside a metric's name.

# The metrics of each epoch, among them `epoch`, from 1, and the `seconds` since the training started.
History = Sequence[Mapping[str, float]]


class RunRecord(Section):
    """A run as `run.json` holds it, which is enough to make it again in any store. `id` is ours, and not MLflow's."""

    id: str
    name: str
    started_ms: int
    params: dict[str, str]
    tags: dict[str, str]
    results: dict[str, float] = {}


def sync_run(store: Store, record: RunRecord, history: History = (), status: str | None = None) -> str:
    """Find or create the record's run, log what it lacks, and return its id in this store.

    `status` is one of MLflow's, such as RUNNING or FINISHED. None leaves it as it is.
    """
    client = store.client
    run = find_run(store, record.id)
    if run is None:
        experiment, _ = store.experiment()
        run = client.create_run(experiment.experiment_id, record.started_ms, {_ID_TAG: record.id}, record.name)
    run_id = run.info.run_id

    metrics = _new_epoch_metrics(run, record, history) + _changed_results(run, record)
    params = [Param(name, value) for name, value in record.params.items() if name not in run.data.params]
    tags = [RunTag(name, value) for name, value in record.tags.items() if run.data.tags.get(name) != value]
    if metrics or params or tags:
        client.log_batch(run_id, metrics, params, tags, synchronous=True)

    if status and run.info.status != status:
        if status == "RUNNING":
            client.update_run(run_id, status)
        else:
            client.set_terminated(run_id, status, _epoch_end_ms(record, history[-1]) if history else None)
    return run_id


def find_run(store: Store, record_id: str) -> Run | None:
    """Return the run of the `RunRecord` with this id, or None if this store lacks it."""
    experiment, _ = store.experiment()
    runs = store.client.search_runs([experiment.experiment_id], f"tags.`{_ID_TAG}` = '{record_id}'", max_results=1)
    return runs[0] if runs else None


def parent_run(store: Store, name: str, files: Sequence[Path] = ()) -> str:
    """Find or create the run of this name, under which a study's or a search's runs are grouped, and return its id.

    The `files` are logged as its artifacts.
    """
    record_id = hashlib.sha256(name.encode()).hexdigest()
    record = RunRecord(id=record_id, name=name, started_ms=now_ms(), params={}, tags={})
    run_id = sync_run(store, record, status="FINISHED")
    for path in files:
        store.client.log_artifact(run_id, str(path))
    return run_id


def placeholder_run(store: Store, version: Version) -> str:
    """Return the id of an empty run, to hold the files of a version whose training this store has not seen."""
    return parent_run(store, f"{version} {version.sha256}")


def with_test_figures(record: RunRecord, figures: Mapping[str, Any]) -> RunRecord:
    """Return the record with more results: the numbers in `figures` (a metrics.json), and each part's mAP50."""
    # Not `isinstance`, which would take True for a number.
    results = {f"test_{name}": float(value) for name, value in figures.items() if type(value) in (int, float)}
    results |= {f"test_custom/{name}": value for name, value in figures.get("custom", {}).items() if value is not None}
    for scope in ("classes", "slices"):
        for index, part in enumerate(figures[scope]):
            if part["map50"] is None:
                continue
            # Metric names refuse most punctuation, and two names may differ only in it.
            safe_name = re.sub(r"[^A-Za-z0-9_-]+", "_", part["name"])[:_MAX_NAME_CHARACTERS]
            key = f"test_map50/{scope}/{safe_name}"
            if key in results:
                key = f"{key}_{index}"
            results[key] = part["map50"]
    return record.model_copy(update={"results": record.results | results})


def run_url(store: Store, record_id: str) -> str | None:
    """Return the address of a run's page on the server, or None if the store is a file or lacks the run."""
    run = None if store.database else find_run(store, record_id)
    if run is None:
        return None
    return f"{server_ui_url(store)}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"


def server_ui_url(store: Store) -> str:
    """Return the address of a server's UI. THREATSCOPE_MLFLOW_UI gives its name as browsers know it."""
    return os.environ.get("THREATSCOPE_MLFLOW_UI") or tracking_server(store.project, store.settings)


def runs_table_url(store: Store, ui_url: str) -> str:
    """Return the address of the project's table of runs in a UI, whose first page is about language models."""
    experiment = store.client.get_experiment_by_name(store.settings.experiment)
    if experiment is None:  # Only then is anything written, so that a read-only account gets the link too.
        experiment, _ = store.experiment()
    return f"{ui_url}/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning"


@contextmanager
def log_in_background(store: Store, record: RunRecord, read_history: Callable[[], History]) -> Iterator[None]:
    """While the block runs, log its epochs as `read_history` shows them. No failure of MLflow reaches the block.

    The run ends as FINISHED; or as FAILED or KILLED, if the block raises an error or is interrupted.
    """
    uploader = _Uploader(store, record, read_history)
    uploader.start()
    try:
        yield
    except BaseException as error:
        uploader.finish("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    uploader.finish("FINISHED")


class _Uploader(threading.Thread):
    """The thread behind `log_in_background`."""

    def __init__(self, store: Store, record: RunRecord, read_history: Callable[[], History]) -> None:
        super().__init__(daemon=True)
        self._store = store
        self._record = record
        self._read_history = read_history
        self._status = "RUNNING"
        self._finishing = threading.Event()
        self._uploaded_history: History | None = None
        self._uploaded_status: str | None = None
        self._is_in_outage = False

    def run(self) -> None:
        while True:
            # The status first: once it is final, the history that is read after it is complete.
            status = self._status
            self._upload(self._read_history(), status)
            if status != "RUNNING":
                return
            self._finishing.wait(SYNC_SECONDS)

    def finish(self, status: str) -> None:
        """Upload the rest with the final `status`, but give up after LAST_SYNC_SECONDS."""
        self._status = status
        self._finishing.set()
        self.join(LAST_SYNC_SECONDS)
        if self._uploaded_status != status:
            logger.warning(f"{self._record.name}: its run in MLflow is incomplete. The register stage will fill it in.")

    def _upload(self, history: History, status: str) -> None:
        """Send the training's history and status to MLflow, if they have changed. An outage gives one warning."""
        if history == self._uploaded_history and status == self._uploaded_status:
            return
        try:
            sync_run(self._store, self._record, history, status)
        except Exception as error:  # No failure of tracking may end the training.
            if not self._is_in_outage:
                logger.warning(
                    f"{self._record.name}: MLflow does not answer ({type(error).__name__}). "
                    "Training goes on, and nothing is lost."
                )
            self._is_in_outage = True
            return
        self._uploaded_history = history
        self._uploaded_status = status
        self._is_in_outage = False


def _new_epoch_metrics(run: Run, record: RunRecord, history: History) -> list[Metric]:
    """Return the metrics of the epochs that the run lacks."""
    last_logged_epoch = run.data.metrics.get("epoch", 0)
    metrics = []
    for epoch in history:
        if epoch["epoch"] <= last_logged_epoch:
            continue
        # `epoch` last, so that an epoch whose upload was cut short is sent again.
        names = [name for name in epoch if name != "epoch"] + ["epoch"]
        metrics += [Metric(name, epoch[name], _epoch_end_ms(record, epoch), int(epoch["epoch"])) for name in names]
    return metrics


def _changed_results(run: Run, record: RunRecord) -> list[Metric]:
    timestamp = now_ms()
    logged = run.data.metrics
    return [Metric(name, value, timestamp, 0) for name, value in record.results.items() if logged.get(name) != value]


def _epoch_end_ms(record: RunRecord, epoch: Mapping[str, float]) -> int:
    return record.started_ms + round(1000 * epoch["seconds"])
