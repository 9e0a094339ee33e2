"""Proves that a version loads and runs, before a promotion or a rollback relies on it."""

import numpy as np

from threatscope.core.errors import ThreatscopeError
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import Version
from threatscope.runtime.detector import Detector

_MAX_ERROR_CHARACTERS = 300


class DoesNotRun(ThreatscopeError):
    """The version's files are whole, but its network cannot be built or run. So the fault is the version's own."""


def load_and_smoke_test(versions: ModelVersions, version: Version, as_served: bool = True) -> Detector:
    """Fetch the version's bundle, build its network, run it once on noise, and return the detector.

    With `as_served`, the bundle comes from where servers get it: from a shared store, even if this clone has a copy.
    """
    bundle = versions.bundle(version, from_store=as_served and versions.is_shared)
    bundle.operating_points  # noqa: B018  # Refuses a bundle without thresholds.
    size = bundle.manifest.preprocessing.image_size
    noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    try:
        detector = Detector(bundle)
        list(detector.predict([noise]))
    except Exception as error:  # Each backend has errors of its own.
        problem = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
        raise DoesNotRun(f"{version} does not run: {problem}") from error
    return detector
