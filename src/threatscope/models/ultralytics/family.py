"""Picks the class of one of Ultralytics' networks."""

from threatscope.config.networks import Network
from threatscope.models.protocol import Model
from threatscope.models.ultralytics.rtdetr import RtDetrModel
from threatscope.models.ultralytics.yolo import YoloModel


def model_class(network: Network) -> type[Model]:
    """Return the class that builds `network`."""
    return RtDetrModel if network.base == "rtdetr" else YoloModel
