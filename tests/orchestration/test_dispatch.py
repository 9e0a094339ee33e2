import asyncio
import threading
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import pytest
from prefect.states import Completed, Running, exception_to_failed_state

from threatscope.core.errors import ThreatscopeError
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


def test_a_workers_refusal_fails_the_flow_with_its_reason_and_is_not_sent_again(monkeypatch):
    refusal = ThreatscopeError("Its libraries differ:\ntorch is 2.0 on this worker.")
    failed = asyncio.run(exception_to_failed_state(refusal))
    submit = Mock(return_value=SimpleNamespace(id=1, state=failed))
    client = Mock(**{"read_flow_runs.return_value": []})
    monkeypatch.setattr(dispatch, "get_client", lambda **_: nullcontext(client))
    monkeypatch.setattr(dispatch, "run_deployment", submit)
    with pytest.raises(ThreatscopeError, match="train@gema ended as Failed") as error:
        dispatch.run_on_pool("gpu", Mock(stage="train@gema"), "team", None, threading.Event())
    assert str(refusal) in str(error.value)
    assert submit.call_count == 1
