"""A user's Ultralytics model YAML as a model. Ultralytics passes parts of it to `eval`, so it counts as code."""

from typing import Any

import torch
from ultralytics.nn.modules import Conv
from ultralytics.nn.tasks import guess_model_scale

from threatscope.config.networks import Network
from threatscope.core.errors import format_list
from threatscope.core.model_interface import ModelInterface
from threatscope.models.protocol import Traits
from threatscope.models.ultralytics.base import WEIGHTS_URL
from threatscope.models.ultralytics.yolo import YoloModel
from threatscope.user_code.loading import definition_error, explain_errors
from threatscope.user_code.sources import read_layout

HEADS = ("Detect", "v10Detect", "Segment")
MIN_INPUT_STRIDE = 32  # The backbone may go coarser than the head's levels.
MASK_LEVEL_STRIDE = 8  # Prototypes are twice as fine as the first level, and masks are learnt at a stride of 4.


class UserLayoutModel(YoloModel):
    """A YOLO whose layers are those of the user's file. Its head decides its strides, its masks and its NMS."""

    def __init__(self, network: Network, class_count: int, stock_layers: bool = False) -> None:
        assert network.code
        usual_activation = Conv.default_act
        try:
            with explain_errors(network.code):
                super().__init__(network, class_count, stock_layers=True)
        finally:  # A layout that fails to parse would leave its activation to every later network in the process.
            Conv.default_act = usual_activation
        head = self.model[-1]
        self.network = network.model_copy(update={"segment": hasattr(head, "proto")})
        self.end2end = hasattr(head, "one2one_cv2")
        strides = [int(stride) for stride in self.stride]
        if strides != sorted(set(strides)):
            raise definition_error(
                network.code, f"the head reads the strides {strides}. List them from fine to coarse."
            )
        if self.network.segment and strides[0] != MASK_LEVEL_STRIDE:
            raise definition_error(network.code, f"a Segment head must start at stride 8, and not at {strides[0]}.")

    @staticmethod
    def layout_of(network: Network) -> dict[str, Any]:
        """Return the file's layout. Its size is `train.size`, or its `scale`, or that in its name, or its first."""
        part = network.code
        assert part
        layout = read_layout(part)
        head = layout["head"][-1][2]
        if head not in HEADS:
            raise definition_error(part, f"its last layer is {head}, but must be one of {format_list(HEADS)}.")
        sizes = list(layout.get("scales") or {})
        size = network.size or layout.get("scale") or ""
        if sizes and not size:
            size = guess_model_scale(part.path) or sizes[0]
        if size and size not in sizes:
            raise definition_error(part, f"it has no size {size!r}. Its `scales` are {format_list(sizes)}.")
        return layout | {"scale": size, "nc": None}  # The dataset decides the number of classes.

    @classmethod
    def describe(cls, network: Network) -> Traits:
        with torch.random.fork_rng(devices=[]):  # Asking for the traits must not change the weights of the next model.
            model = cls(network, 1)
        interface = ModelInterface(
            stride=max(MIN_INPUT_STRIDE, int(model.stride.max())),
            needs_nms=not model.end2end,
            has_masks=model.network.segment,
        )
        return Traits(interface, finest_stride=int(model.stride.min()), weights_url=WEIGHTS_URL)
