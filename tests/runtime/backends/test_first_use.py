import sys

from projects import command

# A process has only one first use, and a third of them deadlocked. So each of many children has its own.
RACES = """
import os, signal, sys, threading, time
from threatscope.runtime.backends.openvino_runner import openvino

def use():
    while not go:
        time.sleep(0)
    openvino.Type.f32.to_dtype()

sys.setswitchinterval(1)
for _ in range(40):
    if not os.fork():
        signal.alarm(20)
        go, threads = False, [threading.Thread(target=use) for _ in range(8)]
        for thread in threads:
            thread.start()
        go = True
        for thread in threads:
            thread.join()
        os._exit(0)
    assert os.wait()[1] == 0, "deadlock"
"""


def test_threads_that_all_begin_to_use_openvino_at_once_do_not_deadlock(tmp_path):
    assert command(tmp_path, sys.executable, "-c", RACES, check=False).returncode == 0


REPLACED = """
import gc, signal, sys
import numpy as np
from threatscope import Detector

def load():
    detector = Detector.load(sys.argv[1])
    detector.scan(np.zeros((64, 64, 3), np.uint8))
    return detector

detectors = [load(), load()]
while detectors:
    del detectors[0]
    gc.collect()
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
signal.raise_signal(signal.SIGUSR1)
"""


def test_a_signal_is_handled_after_detectors_are_freed_oldest_first(trained, tmp_path):
    done = command(tmp_path, sys.executable, "-c", REPLACED, trained.model("gema").bundle, check=False)
    assert (done.returncode, done.stdout) == (0, "handled\n")
