"""Proves that a version runs, before anything relies on it."""

import numpy as np

from threatscope.core.errors import ThreatscopeError
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import Version
from threatscope.runtime.detector import Detector


class DoesNotRun(ThreatscopeError):
    """The version's files are whole, and the fault is its own."""


def load_and_smoke_test(catalogue: ModelVersions, version: Version, as_served: bool = True) -> Detector:
    """Fetch the bundle, build its network and run it once.

    With `as_served`, the bundle comes from where servers get it: from a shared store, even if this clone has a copy.
    """
    bundle = catalogue.bundle(version, from_store=as_served and catalogue.is_shared)
    bundle.operating_points  # noqa: B018  # Refuses a bundle without thresholds.
    size = bundle.manifest.preprocessing.image_size
    try:
        scanner = Detector(bundle)
        list(scanner.predict([np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)]))
    except Exception as error:  # Each runtime has errors of its own.
        raise DoesNotRun(f"{version} does not run: {' '.join(str(error).split())[:300]}") from error
    return scanner
