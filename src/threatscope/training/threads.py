"""Keeps torch's threads quick while other programs use the same cores.

A step has over a thousand parallel regions, and after each, OpenMP's threads spin until all have arrived. That is the
fastest way on free cores. On shared ones, a thread spins away its turn while the one that it waits for has no core.

So the threads sleep as they wait while the machine is busy, which changes no result. Fewer threads are faster still,
because oneDNN's kernels also spin by themselves. But their number decides the order of sums, and so the weights.
"""

import ctypes
import os
import statistics
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, Self

import psutil
import torch

from threatscope.core.environment import user_chose_threads

Choice = Literal["fewer", "all"]  # As many threads as there are free cores, or all threads.
CHOICES: tuple[Choice, ...] = ("fewer", "all")

WAIT_SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")  # A user who sets one has chosen how the threads wait.
LOAD_WINDOW_SECONDS = 0.5  # The kernel counts a core's time in hundredths of a second.
MAX_MISSING_CORES = 0.2  # The machine is quiet while others take no more than this from the cores that we need.
TIMED_STEPS = 3  # A choice is judged by the median of its last steps.
TRIAL_INTERVAL_STEPS = 50  # The slower choice is tried again after the time that it would take for this many steps.


class ThreadTuner:
    """Watches the machine's load during a `with` block, and makes torch's threads sleep as they wait while it is busy.

    If `may_drop_threads`, it also gives the steps of `paced` fewer threads while that is faster.
    """

    def __init__(self, device: torch.device, may_drop_threads: bool = False) -> None:
        self._all_threads = torch.get_num_threads()
        has_threads = device.type == "cpu" and self._all_threads > 1 and sys.platform == "linux"
        self._is_on = has_threads and not any(name in os.environ for name in WAIT_SETTINGS)
        self._may_drop_threads = may_drop_threads and not user_chose_threads()
        self._free_cores = float(self._all_threads)
        self._trials = Trials()
        self._ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch_load, daemon=True)

    def __enter__(self) -> Self:
        if self._is_on:
            self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_on:
            self._ended.set()
            self._watcher.join()
            self._use_threads(self._all_threads)

    @property
    def is_busy(self) -> bool:
        """Whether other programs leave fewer cores than torch has threads."""
        return self._free_cores < self._all_threads - MAX_MISSING_CORES

    def paced(self, steps: Iterable[int]) -> Iterator[int]:
        """Yield the steps, and choose the number of threads for each."""
        for step in steps:
            started = time.monotonic()
            is_choosing = self._may_drop_threads and self.is_busy
            choice = self._trials.choose(started) if is_choosing else "all"
            has_changed = self._use_threads(self._all_threads if choice == "all" else self._fewer_threads())
            yield step
            if is_choosing and not has_changed:  # After a change, oneDNN compiles its kernels anew.
                self._trials.record(choice, started, time.monotonic())

    def _fewer_threads(self) -> int:
        if torch.get_num_threads() < self._all_threads:  # To follow every swing of the load would cost compilations.
            return torch.get_num_threads()
        return max(1, int(self._free_cores + MAX_MISSING_CORES))

    def _use_threads(self, count: int) -> bool:
        """Give torch `count` threads, and say whether that is a change."""
        if count == torch.get_num_threads():
            return False
        torch.set_num_threads(count)
        return True

    def _watch_load(self) -> None:
        cores = os.sched_getaffinity(0)
        while not self._ended.is_set():
            self._measure_free_cores(cores)
            if self.is_busy:
                with sleeping_waits(len(cores)):
                    while self.is_busy and not self._ended.is_set():
                        self._measure_free_cores(cores)

    def _measure_free_cores(self, cores: set[int]) -> None:
        """Measure for a moment how many of `cores` other programs leave free."""
        started = time.monotonic()
        used_before = _seconds_used_by_others(cores)
        if not self._ended.wait(LOAD_WINDOW_SECONDS):
            used = _seconds_used_by_others(cores) - used_before
            self._free_cores = len(cores) - used / (time.monotonic() - started)


class Trials:
    """Finds by timing steps whether fewer threads are faster. That depends on the network, the cores and the load."""

    def __init__(self) -> None:
        self._seconds: dict[Choice, deque[float]] = defaultdict(lambda: deque(maxlen=TIMED_STEPS))
        self._last_used: dict[Choice, float] = {}

    def record(self, choice: Choice, started: float, ended: float) -> None:
        """Note that a step with `choice` ran between these times."""
        self._seconds[choice].append(ended - started)
        self._last_used[choice] = ended

    def choose(self, now: float) -> Choice:
        """Return a choice whose trial is due, or else the faster."""
        for choice in CHOICES:
            if choice not in self._last_used:
                return choice
            if now - self._last_used[choice] > TRIAL_INTERVAL_STEPS * self._step_seconds(choice):
                return choice
        return min(CHOICES, key=self._step_seconds)

    def _step_seconds(self, choice: Choice) -> float:
        return statistics.median(self._seconds[choice])


@contextmanager
def sleeping_waits(core_count: int) -> Iterator[None]:
    """Make OpenMP's threads sleep as they wait, and not spin, in a process that may run on `core_count` cores.

    GNU OpenMP reads its settings only when it is loaded. But it cuts its 300,000 spins to 100 while it has more threads
    than cores, as its manual says under GOMP_SPINCOUNT. So this keeps an idle team of that many threads.
    """
    openmp = ctypes.CDLL(torch._C.__file__)  # Other libraries bring copies of OpenMP, and this finds torch's.
    ended = threading.Event()

    def keep_team() -> None:
        # The team runs a function that does nothing, and then lives as long as this thread.
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, core_count + 1, 0)
        ended.wait()

    keeper = threading.Thread(target=keep_team, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        ended.set()
        keeper.join()


def _seconds_used_by_others(cores: set[int]) -> float:
    """Return a clock of the CPU time that other processes have used on `cores`."""
    used = [times.user + times.nice + times.system for times in psutil.cpu_times(percpu=True)]
    return float(sum(seconds for core, seconds in enumerate(used) if core in cores)) - time.process_time()
