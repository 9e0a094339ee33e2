import threading
from types import SimpleNamespace

import httpx
import pytest
from prefect.states import Completed, Running

from threatscope.orchestration import dispatch


def wait_through(error, monkeypatch):
    """Wait for a run whose server answers the first poll with `error`, and the next with the run's completion."""
    monkeypatch.setattr(dispatch, "POLL_SECONDS", 0)
    errors = [error]

    def read_flow_run(_):
        if errors:
            raise errors.pop()
        return SimpleNamespace(state=Completed())

    run = SimpleNamespace(id=1, name="train@gema", state=Running())
    return dispatch.wait_for_final_state(SimpleNamespace(read_flow_run=read_flow_run), run, threading.Event())


def status_error(code):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(code))


@pytest.mark.parametrize("error", [httpx.ConnectError(""), status_error(502)], ids=["direct", "behind a proxy"])
def test_a_training_is_awaited_through_an_outage_of_prefect(error, monkeypatch):
    assert wait_through(error, monkeypatch).is_completed()


def test_a_refusal_is_no_outage(monkeypatch):
    with pytest.raises(httpx.HTTPStatusError):
        wait_through(status_error(401), monkeypatch)
