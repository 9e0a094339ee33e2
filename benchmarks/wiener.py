"""Our Wiener filter against SciPy's, from 8-bit pixels to 8-bit pixels."""

import numpy as np
from scipy import signal

from benchmarks.timing import interleaved
from threatscope.core.wiener import wiener

TARGET = 20
SIZES_WH = {"640x640": (640, 640), "335x880": (335, 880), "2000x1040": (2000, 1040)}


def run():
    sizes = {}
    for name, (width, height) in SIZES_WH.items():
        plane = np.random.default_rng(0).normal(120, 30, (height, width)).clip(0, 255).astype(np.uint8)
        works = {
            "scipy": lambda plane=plane: np.rint(signal.wiener(plane.astype(np.float32), 5)).astype(np.uint8),
            "ours": lambda plane=plane: wiener(plane, 5),
        }
        seconds = interleaved(works, 15)
        sizes[name] = seconds | {"ratio": round(seconds["scipy"] / seconds["ours"], 1)}
    ratio = min(size["ratio"] for size in sizes.values())
    return {"ratio": ratio, "target": TARGET, "met": ratio >= TARGET, "seconds": sizes}
