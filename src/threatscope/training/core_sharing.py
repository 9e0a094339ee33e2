"""Keeps a training on the CPU quick while other programs use the same cores.

A step has over a thousand parallel regions, and after each, OpenMP's threads spin until all have arrived. That is the
fastest way on free cores. On shared ones, a thread spins away its turn while the one that it waits for has no core.

Fewer threads would mend that, but the number of threads decides the order of sums, and so the weights. This module
changes only how the threads wait and where they run, so a run gives the same weights on a busy and a quiet machine.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from typing import Literal

import psutil
import torch

# The threads spin on all cores, sleep on all cores, or sleep and take turns on the cores that are free.
Mode = Literal["spin", "sleep", "confine"]
MODES: tuple[Mode, ...] = ("confine", "sleep", "spin")  # In the order in which they are tried.

# A user who sets one of these has chosen how the threads wait, or where they run.
USER_SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
LOAD_WINDOW_SECONDS = 0.5  # The kernel counts a core's time in hundredths of a second.
MAX_MISSING_CORES = 0.2  # The machine is quiet while others take no more than this from the cores that we need.
TRIAL_SHARE = 0.02  # Of the time on a busy machine: what each slower mode gets, to show whether it still is slower.
PARALLEL_ELEMENTS = 2**16  # torch fills a tensor of this size with all its threads.


class CoreLoad:
    """Measures how much of each core other programs leave to this one."""

    def __init__(self, cores: set[int]) -> None:
        self.free = dict.fromkeys(cores, 1.0)  # By the core's number, as a share of its time.
        self._last = self._read_clocks()

    def update(self, own_cores: set[int]) -> None:
        """Measure `free` anew, if enough time has passed. This process is taken to have used `own_cores` evenly."""
        started, own_before, used_before = self._last
        if time.monotonic() - started < LOAD_WINDOW_SECONDS:
            return
        now, own, used = self._last = self._read_clocks()
        for core in self.free:
            by_others = used.get(core, 0) - used_before.get(core, 0)
            if core in own_cores:
                by_others -= (own - own_before) / len(own_cores)
            self.free[core] = 1 - by_others / (now - started)

    def total(self) -> float:
        """Return how many cores' worth of time is free."""
        return sum(self.free.values())

    def freest_cores(self) -> set[int]:
        """Return as many cores as are wholly free, and at least one."""
        count = max(1, int(self.total() + MAX_MISSING_CORES))
        return set(sorted(self.free, key=self.free.__getitem__, reverse=True)[:count])

    @staticmethod
    def _read_clocks() -> tuple[float, float, dict[int, float]]:
        """Return the time, this process's CPU time, and each core's time in use, all in seconds."""
        used = [times.user + times.nice + times.system for times in psutil.cpu_times(percpu=True)]
        return time.monotonic(), time.process_time(), dict(enumerate(used))


class ModeTrials:
    """Finds the fastest mode by timing steps. Which it is depends on the network, the cores and the other programs."""

    def __init__(self) -> None:
        self._seconds: dict[Mode, float] = {}  # Of each mode's last step.
        self._due: dict[Mode, float] = {}  # When each mode is to be tried again.

    def record(self, mode: Mode, started: float, ended: float) -> None:
        """Note that a step in `mode` ran between these times."""
        self._seconds[mode] = ended - started
        self._due[mode] = started + (ended - started) / TRIAL_SHARE

    def fastest(self) -> Mode:
        """Return the mode whose last step was the shortest."""
        return min(MODES, key=lambda mode: self._seconds.get(mode, math.inf))

    def next_mode(self, now: float) -> Mode:
        """Return a mode whose trial is due, or else the fastest."""
        return next((mode for mode in MODES if self._due.get(mode, now) <= now), self.fastest())


class CoreSharing:
    """Sets the mode of torch's threads for each step of a training. `close` puts the process back as it was."""

    def __init__(self) -> None:
        self._all_cores = os.sched_getaffinity(0)
        self._own_cores = self._all_cores
        self._load = CoreLoad(self._all_cores)
        self._trials = ModeTrials()
        self._is_first_step = True
        self._spins = True
        self._sleep = ExitStack()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Time one step. What follows it, such as validation, runs in the fastest mode and never in one on trial."""
        self._load.update(self._own_cores)
        is_quiet = self._load.total() >= torch.get_num_threads() - MAX_MISSING_CORES
        if self._is_first_step:  # The load is not known yet, and the step's time is no guide, as it compiles kernels.
            self._is_first_step = False
            self._set_mode("sleep")
            yield
            return
        started = time.monotonic()
        mode = "spin" if is_quiet else self._trials.next_mode(started)
        self._set_mode(mode)
        yield
        self._trials.record(mode, started, time.monotonic())
        if not is_quiet:
            self._set_mode(self._trials.fastest())

    def close(self) -> None:
        """Let the threads spin again, on all the cores that the process had."""
        self._set_mode("spin")

    def _set_mode(self, mode: Mode) -> None:
        if mode == "spin":
            self._sleep.close()
        elif self._spins:
            self._sleep.enter_context(sleeping_waits(len(self._all_cores)))
        self._spins = mode == "spin"

        cores = self._load.freest_cores() if mode == "confine" else self._all_cores
        if cores != self._own_cores:
            self._own_cores = cores
            for thread in psutil.Process().threads():
                with suppress(ProcessLookupError):  # The thread has just ended.
                    os.sched_setaffinity(thread.id, cores)


@contextmanager
def sharing_cores(device: torch.device) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Yield a function whose result is the context in which to take one training step."""
    has_threads = device.type == "cpu" and torch.get_num_threads() > 1
    if not has_threads or sys.platform != "linux" or any(name in os.environ for name in USER_SETTINGS):
        yield nullcontext
        return
    with closing(CoreSharing()) as sharing:
        yield sharing.step


@contextmanager
def sleeping_waits(core_count: int) -> Iterator[None]:
    """Make OpenMP's threads sleep while they wait, and not spin, in a process that has `core_count` cores.

    GNU OpenMP reads its settings only when it is loaded. But it cuts its 300,000 spins to 100 while it has more threads
    than cores: see GOMP_SPINCOUNT in its manual. So this keeps idle threads, each with an idle team of OpenMP's.
    """
    done = threading.Event()

    def keep_a_team() -> None:
        torch.ones(PARALLEL_ELEMENTS)
        done.wait()

    team_count = math.ceil(core_count / (torch.get_num_threads() - 1))  # A team's first thread does not count.
    keepers = [threading.Thread(target=keep_a_team, daemon=True) for _ in range(team_count)]
    for keeper in keepers:
        keeper.start()
    try:
        yield
    finally:
        done.set()
        for keeper in keepers:
            keeper.join()
