"""Logging a training's epochs in the background, in a real MLflow store."""

import threading

import pytest

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.release.registry import runs
from threatscope.release.registry.runs import RunRecord, find_run, log_in_background
from threatscope.release.registry.store import Store

from projects import wait_for


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(ProjectPaths(tmp_path_factory.mktemp("runs")), Tracking())


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A slow machine must not look like an outage."""
    monkeypatch.setattr(runs, "LAST_SYNC_SECONDS", 600)


def run_record(name):
    return RunRecord(id=name, name=name, started_ms=0, params={}, tags={})


def test_the_last_epoch_is_logged_if_the_training_ends_while_its_history_is_being_read(store):
    epochs = [{"epoch": 1, "seconds": 1.0}]
    is_reading = threading.Event()

    def read_slowly():
        epochs_so_far = list(epochs)
        is_reading.set()
        uploader = threading.current_thread()
        wait_for(uploader._finishing.is_set)
        return epochs_so_far

    with log_in_background(store, run_record("raced"), read_slowly):
        is_reading.wait()
        epochs.append({"epoch": 2, "seconds": 2.0})
    run = find_run(store, "raced")
    assert (run.info.status, run.data.metrics["epoch"]) == ("FINISHED", 2)


@pytest.mark.parametrize(("error", "status"), [(ValueError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_a_training_that_raises_ends_its_run_and_keeps_its_error(store, error, status):
    with pytest.raises(error), log_in_background(store, run_record(status), list):
        raise error
    assert find_run(store, status).info.status == status
