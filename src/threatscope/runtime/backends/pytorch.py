"""The PyTorch backend: the reference, and half precision on CUDA. Its runner is in `models/torch_backend.py`."""

import logging

from threatscope.runtime.backends.protocol import BuildSource, Runner
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.full_install import TORCH_BACKEND, NotInstalledError
from threatscope.runtime.variant import Device, Precision

logger = logging.getLogger(__name__)


class TorchBackend:
    """Runs a bundle's weights in the model's own code, which only a full install has."""

    def available(self, device: Device) -> bool:
        """Return whether PyTorch is installed and, for `cuda`, has a GPU."""
        try:
            torch_backend = TORCH_BACKEND.load()
        except NotInstalledError:
            return False
        return device != "cuda" or torch_backend.has_cuda()

    def build(self, source: BuildSource, precision: Precision) -> dict[str, bytes]:
        """Return no files, because the weights are all that PyTorch needs."""
        return {}

    def load(self, bundle: Bundle) -> Runner:
        """Return the network on a GPU if there is one. Without one, it runs in single precision whatever it asks."""
        torch_backend = TORCH_BACKEND.load()
        variant = bundle.manifest.variant
        has_device = self.available(variant.device)
        if not has_device:
            logger.warning(
                "This bundle was packaged for a GPU, and there is none. It runs slowly, in single precision."
            )
        half = variant.precision == "fp16" and has_device
        return torch_backend.load_runner(bundle, half)
