"""Proves that a version loads and runs, before a promotion or a rollback relies on it."""

from threatscope.release.registry.model_versions import ModelVersions
from threatscope.release.registry.names import Version
from threatscope.runtime.detector import Detector
from threatscope.runtime.smoke_test import smoke_test


def load_and_smoke_test(versions: ModelVersions, version: Version, as_served: bool = True) -> Detector:
    """Fetch the version's bundle, build its network, run it once on noise, and return the detector.

    With `as_served`, the bundle comes from where servers get it: from a shared store, even if this clone has a copy.
    """
    bundle = versions.bundle(version, from_store=as_served and versions.is_shared)
    return smoke_test(bundle, str(version))
