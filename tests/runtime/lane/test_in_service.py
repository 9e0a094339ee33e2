"""A lane under a running server, two installs at once, a full disk, and a kill at any moment."""

import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import groupby

import httpx
import pytest

from threatscope import ThreatscopeError
from threatscope.runtime.lane.installing import install_shipment
from threatscope.runtime.lane.rollback import roll_back
from threatscope.runtime.lane.status import read_status

from projects import free_port, started, wait_for

# Copies the lane before each change that an install and a rollback make to it. A copy is what a kill then would leave.
SNAPSHOTS = """
import os, shutil, sys
from pathlib import Path
from threatscope.runtime.lane.installing import install_shipment
from threatscope.runtime.lane.rollback import roll_back

file, lane, snapshots = map(Path, sys.argv[1:])
is_copying = False

def snapshot(event, details):
    global is_copying
    writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
    if not is_copying and (writes or event in ("os.rename", "os.remove", "os.rmdir")):
        is_copying = True
        shutil.copytree(lane, snapshots / f"{len(os.listdir(snapshots)):03}", copy_function=os.link)
        is_copying = False

sys.addaudithook(snapshot)
install_shipment(file, lane)
roll_back(lane)
above = {"release", "pipeline", "models", "datasets"}
assert not {name.split(".")[1] for name in sys.modules if name.startswith("threatscope.")} & above
assert not {"torch", "mlflow", "dvc", "polars"} & set(sys.modules)
"""


def test_a_server_follows_an_install_and_a_rollback_and_drops_no_request(shipped, bundle_of, lane, image, tmp_path):
    install_shipment(shipped("promote 1"), lane)
    port, stopped = free_port(), threading.Event()
    url = f"http://127.0.0.1:{port}"
    answers_by_client = [[], [], []]

    def is_ready():
        assert server.poll() is None, (tmp_path / "process.log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/ready", verify=False).status_code == 200

    def send(answers):
        with httpx.Client(timeout=60, verify=False) as client:
            while not stopped.wait(0.01):
                response = client.post(f"{url}/scan", content=image.read_bytes())
                answers.append((response.status_code, response.json().get("model"), response.json().get("bundle")))

    def wait_until_all_get(model):
        def all_have_it():
            assert not any(client.done() for client in clients)
            return all(answers and answers[-1][1] == model for answers in answers_by_client)

        wait_for(all_have_it)

    serve = [sys.executable, "-m", "threatscope", "serve", lane, "--port", port, "--poll-seconds", 0.1]
    with started(tmp_path, *serve) as server, ThreadPoolExecutor(3) as pool:
        wait_for(is_ready)
        clients = [pool.submit(send, answers) for answers in answers_by_client]
        try:
            wait_until_all_get("gema/1")
            install_shipment(shipped("promote 1", "promote 2"), lane)
            wait_until_all_get("gema/2")
            roll_back(lane)
            wait_until_all_get("gema/1")
        finally:
            stopped.set()
        for client in clients:
            client.result()

    expected = [(200, f"gema/{version}", bundle_of(version).sha256) for version in (1, 2, 1)]
    for answers in answers_by_client:
        assert [answer for answer, _ in groupby(answers)] == expected


def test_a_kill_at_any_moment_leaves_a_whole_model_and_the_install_can_be_run_again(shipped, lane, tmp_path):
    steps = ["promote 1", "promote 2", "promote 3"]
    install_shipment(shipped(*steps[:1]), lane)
    install_shipment(shipped(*steps[:2]), lane)
    path, snapshots = shipped(*steps), tmp_path / "snapshots"
    snapshots.mkdir()
    subprocess.run([sys.executable, "-c", SNAPSHOTS, path, lane, snapshots], check=True)

    statuses = {folder: read_status(folder) for folder in sorted(snapshots.iterdir())}
    assert [status.damage for status in statuses.values() if status.damage] == []
    outcomes = [(status.in_service.version, status.as_json()["rollback_to"]) for status in statuses.values()]
    assert [outcome for outcome, _ in groupby(outcomes)] == [(2, 1), (3, 2), (2, None)]

    change = outcomes.index((3, 2))
    for folder in list(statuses)[change - 1 : change + 1]:  # Just before and just after the rename of lane.json.
        install_shipment(path, folder)
        assert read_status(folder).in_service.version == 3
        assert sorted(path.name for path in (folder / "installs").iterdir()) == ["000002", "000003"]


def test_two_installs_at_once_end_with_the_newer_record(shipped, lane):
    older, newer = shipped("promote 1"), shipped("promote 1", "promote 2")
    with ThreadPoolExecutor(4) as pool:
        installs = [pool.submit(install_shipment, path, lane) for path in (older, newer, older, newer)]
    for refusal in filter(None, (install.exception() for install in installs)):
        assert isinstance(refusal, ThreatscopeError) and "is older than" in str(refusal)
    status = read_status(lane)
    assert [event.release.version for event in status.state.history] in ([1, 2], [2])
    assert status.damage is None


@contextmanager
def room_for(file_bytes):
    """The system refuses to write more of any file than this, as a full disk would."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_changes_nothing_and_leaves_nothing_behind(shipped, lane):
    install_shipment(shipped("promote 1"), lane)
    install_shipment(shipped("promote 1", "promote 2"), lane)
    path = shipped("promote 1", "promote 2", "promote 3")
    before = sorted(lane.rglob("*")), read_status(lane)
    with pytest.raises(OSError, match="File too large"), room_for(1_000_000):
        install_shipment(path, lane)
    with pytest.raises(OSError, match="File too large"), room_for(500):
        roll_back(lane)
    assert (sorted(lane.rglob("*")), read_status(lane)) == before
