"""Picks the class of one of the detectors that are built on torchvision."""

from threatscope.config.networks import Network
from threatscope.models.protocol import Model
from threatscope.models.torchvision.fcos import FcosModel


def model_class(network: Network) -> type[Model]:
    """Return the class that builds `network`."""
    return FcosModel
