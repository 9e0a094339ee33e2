"""Times our Wiener filter against SciPy's, from 8-bit pixels to 8-bit pixels."""

import numpy as np
from scipy import signal

from benchmarks.timing import time_in_turns
from threatscope.core.wiener import wiener

TARGET = 20  # Times as fast as SciPy.
SIZES_WH = {"640x640": (640, 640), "335x880": (335, 880), "2000x1040": (2000, 1040)}


def run():
    """Return the seconds of both filters at each size, and the lowest ratio."""
    sizes = {}
    for name, (width, height) in SIZES_WH.items():
        plane = np.random.default_rng(0).normal(120, 30, (height, width)).clip(0, 255).astype(np.uint8)
        tasks = {
            "scipy": lambda plane=plane: np.rint(signal.wiener(plane.astype(np.float32), 5)).astype(np.uint8),
            "ours": lambda plane=plane: wiener(plane, 5),
        }
        seconds = time_in_turns(tasks, 15)
        sizes[name] = seconds | {"ratio": round(seconds["scipy"] / seconds["ours"], 1)}
    ratio = min(size["ratio"] for size in sizes.values())
    return {"ratio": ratio, "target": TARGET, "met": ratio >= TARGET, "seconds": sizes}
