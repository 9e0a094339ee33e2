"""Measures throughput: how many images a second a detector takes from their files' bytes to decisions."""

import statistics
from collections.abc import Sequence
from itertools import cycle, islice
from time import perf_counter
from typing import TypedDict

from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation.hardware import describe_hardware
from threatscope.runtime.detector import Detector

TIMED_PASSES = 3
MIN_PASS_SECONDS = 0.2
MIN_PASS_IMAGES = 8
MIN_IMAGES_PER_THREAD = 2


class Throughput(TypedDict):
    """A detector's speed, and what it holds for."""

    images_per_second: float
    variant: str  # Where the network ran, by the name that settings give it, such as `int8` or `torch`.
    hardware: str  # The number of cores and the CPU, with the GPU if one was used.


def measure_throughput(detectors: Sequence[Detector], dataset: Dataset, original: Shards) -> list[Throughput]:
    """Return each detector's throughput on all cores, as the median of TIMED_PASSES passes over images of `dataset`.

    The detectors take turns, so that other load on the machine falls on all alike. Each takes about two seconds, or
    five of the smallest passes if that is longer. Score them on `dataset` first, which compiles its input shapes.
    """
    hashes = dataset.images["sha256"].sort().to_list()
    if not hashes:
        raise ThreatscopeError("There is no image to time the model on.")
    samples = [_warm_sample(detector, hashes, original) for detector in detectors]
    rates: list[list[float]] = [[] for _ in detectors]
    for _ in range(TIMED_PASSES):
        for detector, files, detector_rates in zip(detectors, samples, rates, strict=True):
            detector_rates.append(len(files) / _seconds_to_scan(detector, files))
    return [
        Throughput(
            images_per_second=statistics.median(detector_rates),
            variant=str(detector.manifest.variant.target),
            hardware=describe_hardware(detector.manifest.variant),
        )
        for detector, detector_rates in zip(detectors, rates, strict=True)
    ]


def format_rate(images_per_second: float) -> str:
    """Round a throughput for reading. Only a slow model's has decimals."""
    return f"{images_per_second:,.0f}" if images_per_second >= 10 else f"{images_per_second:.2g}"


def _warm_sample(detector: Detector, hashes: Sequence[str], original: Shards) -> list[bytes]:
    """Return enough files for a pass of MIN_PASS_SECONDS. Scanning them to find that out warms the detector up.

    They are the first of `hashes`, which are repeated if there are too few.
    """
    count = max(MIN_PASS_IMAGES, MIN_IMAGES_PER_THREAD * detector.runner.worker_threads)
    while True:
        files = [original.read_bytes(sha256) for sha256 in islice(cycle(hashes), count)]
        # A pass may be slow only because it compiled a shape, so a slow pass is confirmed by a second.
        if all(_seconds_to_scan(detector, files) >= MIN_PASS_SECONDS for _ in range(2)):
            return files
        count *= 2


def _seconds_to_scan(detector: Detector, files: list[bytes]) -> float:
    started = perf_counter()
    detector.scan(files)
    return perf_counter() - started
