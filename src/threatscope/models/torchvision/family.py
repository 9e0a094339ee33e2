"""Picks the class of one of the detectors that are built on torchvision."""

from threatscope.config.networks import Network
from threatscope.models.protocol import Model
from threatscope.models.torchvision.faster_rcnn import FasterRcnnModel
from threatscope.models.torchvision.fcos import FcosModel
from threatscope.models.torchvision.ssd import SsdModel


def model_class(network: Network) -> type[Model]:
    """Return the class that builds `network`."""
    if network.base == "ssd":
        return SsdModel
    return FcosModel if network.base == "fcos" else FasterRcnnModel
