"""torch's threads on a busy machine. The load is made up, because the tests' machine has a load of its own."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from threatscope.training import threads
from threatscope.training.threads import ThreadTuner, Trials, sleeping_waits

from projects import command, wait_for

CPU = torch.device("cpu")
CORES = os.sched_getaffinity(0)

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="One core has nothing to share.")


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    for name in (*threads.WAIT_SETTINGS, "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def load(monkeypatch):
    """A dictionary whose `cores` says how many cores other programs use."""
    load = {"cores": len(CORES)}
    monkeypatch.setattr(threads, "LOAD_WINDOW_SECONDS", 0.01)
    monkeypatch.setattr(threads, "_seconds_used_by_others", lambda _: load["cores"] * time.monotonic())
    return load


def waits_asleep():
    """Say whether OpenMP's worker sleeps between two parallel regions that are 100 microseconds apart."""
    values = torch.ones(2**16)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(40):
        values.fill_(1)
        until = time.perf_counter() + 1e-4
        while time.perf_counter() < until:
            pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before >= 30


def test_openmp_sleeps_only_inside_the_block_although_torch_was_loaded_first():
    # In a process of its own, because the threads of earlier tests may have left teams behind.
    script = (
        "import torch, test_threads as t; torch.set_num_threads(2)\n"
        "with t.sleeping_waits(len(t.CORES)): assert t.waits_asleep()\n"
        "t.wait_for(lambda: not t.waits_asleep(), seconds=20)"
    )
    command(Path(__file__).parent, sys.executable, "-c", script, PYTHONPATH=os.pathsep.join(sys.path))


def test_sleeping_changes_no_gradient():
    layers = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8))
    images = torch.rand(4, 8, 64, 64)

    def gradient():
        return torch.autograd.grad(layers(images).relu().sum(), layers[0].weight)[0]

    spinning = gradient()
    with sleeping_waits(len(CORES)):
        assert torch.equal(gradient(), spinning)


def test_the_tuner_follows_the_load_and_leaves_no_thread_behind(load):
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    before = thread_ids()
    with ThreadTuner(CPU):
        wait_for(lambda: len(thread_ids() - before) > len(CORES), seconds=20)
        load["cores"] = 0
        wait_for(lambda: len(thread_ids() - before) == 1, seconds=20)
    wait_for(lambda: thread_ids() <= before, seconds=20)


def test_another_process_counts_as_load_and_our_own_work_does_not():
    before = threads._seconds_used_by_others(CORES)
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"], check=True)
    assert threads._seconds_used_by_others(CORES) - before > 0.2
    assert threads._seconds_used_by_others(set()) == pytest.approx(-time.process_time(), abs=0.1)


@pytest.mark.parametrize(
    ("may_drop_threads", "settings", "expected"),
    [
        (True, {}, {1, 2}),
        (False, {}, {2}),
        (True, {"OMP_NUM_THREADS": "02"}, {2}),
        (True, {"OMP_WAIT_POLICY": "active"}, {2}),
    ],
)
def test_threads_are_dropped_only_if_the_run_and_the_user_allow(
    load, monkeypatch, may_drop_threads, settings, expected
):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with ThreadTuner(CPU, may_drop_threads) as tuner:
        if "OMP_WAIT_POLICY" not in settings:
            wait_for(lambda: tuner.is_busy, seconds=20)
        assert {torch.get_num_threads() for _ in tuner.paced(range(8))} == expected
    assert torch.get_num_threads() == 2


def test_trials_cost_little_and_follow_a_change():
    trials = Trials()
    now = 0
    for seconds in ({"fewer": 1, "all": 4}, {"fewer": 3, "all": 1}, {"fewer": 0.5, "all": 1}):
        started = now
        for _ in range(3000):
            choice = trials.choose(now)
            trials.record(choice, now, now + seconds[choice])
            now += seconds[choice]
        assert now - started < 1.1 * 3000 * min(seconds.values())
