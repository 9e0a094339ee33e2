"""Proves that a bundle loads and decides on this machine, before it goes into service."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from threatscope.core.errors import ThreatscopeError
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.detector import Detector

_MAX_ERROR_CHARACTERS = 300


class DoesNotRun(ThreatscopeError):
    """The version's files are whole, but its network cannot be built or run. So the fault is the version's own."""


def smoke_test(bundle: Bundle, version: str, every_shape: bool = False) -> Detector:
    """Build the network of `version` (NAME/VERSION), have it decide on noise, and return the detector.

    With `every_shape`, the network is also compiled for each of its input shapes, as a server does before it uses one.
    """
    bundle.operating_points  # noqa: B018  # Refuses a bundle without thresholds.
    size = bundle.manifest.preprocessing.image_size
    noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    try:
        detector = Detector(replace(bundle, folder=Path(version)))  # As messages should name it.
        if every_shape:
            detector.warm_up()
        list(detector.predict([noise]))  # Noise reaches no threshold, so only this takes faint boxes through NMS.
        (result,) = detector.scan(noise)
    except Exception as error:  # Each backend has errors of its own.
        problem = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
        raise DoesNotRun(f"{version} does not run: {problem}") from error
    if result.error:
        raise DoesNotRun(f"{version} does not run: {result.error}.")
    return detector
