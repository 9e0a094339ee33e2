"""Turns a stock YOLOv8 or YOLOv5 into one of the papers' networks, by applying a network's switches.

Ultralytics' YAML parser cannot name our layers. It also matches weights by name, so an inserted layer would lose most
of the pretrained weights. Editing a network that is already built and loaded avoids both.
"""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import nn
from ultralytics.nn.modules import Conv, RepNCSPELAN4
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.torch_utils import initialize_weights

from threatscope.config.networks import Network
from threatscope.models.layers.attention import MultiScaleAttention
from threatscope.models.layers.doam import DeOcclusionAttention, add_edge_channel
from threatscope.models.layers.eod import ResidualConv, UnevenC2f
from threatscope.models.layers.fer import WideStem
from threatscope.models.layers.lim import LateralInhibition, Level
from threatscope.models.layers.timm_backbone import TimmBackbone

LayerKey = int | str  # A stock layer's number, or a name for a new layer.

# The numbers of stock layers. The YOLOs since v5 have the same backbone layout, but for YOLOv9e.
BACKBONE_BLOCKS = (2, 4, 6, 8)
BACKBONE_STRIDES = (4, 8, 16, 32)  # Of the blocks.
BACKBONE_OUTPUTS = (4, 6, 9)
BACKBONE_DOWNSAMPLERS = (0, 1, 3, 5, 7)


@dataclass(frozen=True)
class Neck:
    """The numbers of a stock neck's blocks, and of its stride-2 convolutions."""

    blocks: tuple[int, ...]
    downsamplers: tuple[int, ...]


NECKS = {"yolov8": Neck((12, 15, 18, 21), (16, 19)), "yolov5": Neck((13, 17, 20, 23), (18, 21))}
YOLOV8_P2_NECK = Neck((12, 15, 18, 21, 24, 27), (19, 22, 25))

# RepNCSPELAN4's two inner widths and its depth, at size n. The paper gives no layout, and both agree with its GFLOPs.
GELAN_BACKBONE = {2: (64, 32, 3), 4: (128, 64, 3), 6: (256, 128, 3), 8: (256, 128, 3)}
GELAN_NECK = (256, 128, 1)
LIM_WIDTH = 64  # At size n.

ACTIVATIONS = {"relu": nn.ReLU, "hardswish": nn.Hardswish, "leaky-relu": lambda: nn.LeakyReLU(0.1)}


def apply_switches(model: DetectionModel, network: Network, keep_function: bool) -> list[nn.Module]:
    """Edit a stock model in place. With `keep_function`, new parts start so as to compute what the model did.

    Returns the stock layers that are gone, but whose weights live on in the layers that replaced them.
    """
    if network.base not in NECKS:
        return []
    editor = _Editor(model, network, keep_function)
    if network.gelan:
        editor.use_gelan_blocks()
    if network.bottleneck_share:
        editor.use_uneven_blocks(network.bottleneck_share)
    if network.fer_stem:
        editor.widen_stem()
    if network.dropout:
        editor.add_dropout()
    if network.head_convs:
        editor.deepen_head()
    if network.lim:
        editor.add_lateral_inhibition()
    if network.attention:
        editor.add_attention()
    editor.write_into(model)
    for layer in model.model:
        if isinstance(layer, TimmBackbone):  # Its weights were learnt with its own activations and epsilons.
            continue
        if network.activation in ACTIVATIONS:
            _replace_silu(layer, network.activation)
        initialize_weights(layer)  # Despite its name, it only gives each BatchNorm Ultralytics' epsilon and momentum.
    return editor.absorbed_layers


def use_timm_backbone(model: DetectionModel, name: str, with_p2: bool) -> None:
    """Put a model of timm's in place of a stock backbone, up to its pooling layer. No layer changes its number.

    Layer 0 gives all maps. Each stage's downsampler then picks one, and its block is a 1x1 convolution to the width
    that the neck expects.
    """
    first_stage = 0 if with_p2 else 1
    widths = _output_widths(model.model[: BACKBONE_BLOCKS[-1] + 1])
    backbone = TimmBackbone(name, BACKBONE_STRIDES[first_stage:])
    layers: dict[int, nn.Module] = {0: backbone, 1: nn.Identity(), 2: nn.Identity()}
    for level, number in enumerate(BACKBONE_BLOCKS[first_stage:]):
        layers[number - 1] = Level(level)
        layers[number] = Conv(backbone.channels[level], widths[number])
        initialize_weights(layers[number])
    for number, layer in layers.items():
        _place_layer(layer, number, 0 if isinstance(layer, Level) else -1)
        model.model[number] = layer
    model.save = sorted({0, *model.save})


def add_doam(model: DetectionModel) -> None:
    """Put DOAM before any YOLO's first layer, as a part of that layer. The model computes what it did before."""
    stem = model.model[0]
    if isinstance(stem, TimmBackbone):
        stem.add_doam()
        return
    add_edge_channel(next(layer for layer in stem.modules() if isinstance(layer, nn.Conv2d)))
    # The name becomes a scope in the exported graph, by which these operations are kept out of INT8.
    layer = nn.Sequential(OrderedDict(doam=DeOcclusionAttention(), stem=stem))
    layer.i = stem.i
    layer.f = stem.f
    model.model[0] = layer


class _Editor:
    """A model's layers and their connections, by keys that stay the same while layers come and go."""

    def __init__(self, model: DetectionModel, network: Network, keep_function: bool) -> None:
        self.network = network
        self.keep_function = keep_function
        self.neck = YOLOV8_P2_NECK if network.p2 else NECKS[network.base]
        scales = model.yaml["scales"]  # Each size's depth, width and most channels.
        self.width_scale = scales[network.size][1] / scales["n"][1]

        self.stock = list(model.model)
        self.layers: dict[LayerKey, nn.Module] = dict(enumerate(self.stock))
        # What each layer reads. The order of this dictionary is the order in which the layers run.
        self.inputs: dict[LayerKey, list[LayerKey]] = {layer.i: _input_numbers(layer) for layer in self.stock}
        # The channels of the layers that attention follows.
        self.neck_widths: dict[LayerKey, int] = {key: _out_channels(self.stock[key]) for key in self.neck.blocks}
        self.absorbed_layers: list[nn.Module] = []

    def use_gelan_blocks(self) -> None:
        """Put GELAN blocks in place of the backbone's four blocks, or of one of the neck's (GEMA)."""
        layout = GELAN_BACKBONE if self.network.gelan == "backbone" else {self.neck.blocks[1]: GELAN_NECK}
        for number, (outer_width, inner_width, depth) in layout.items():
            block = self.stock[number]
            self.layers[number] = RepNCSPELAN4(
                block.cv1.conv.in_channels,
                _out_channels(block),
                round(outer_width * self.width_scale),
                round(inner_width * self.width_scale),
                depth,
            )

    def use_uneven_blocks(self, bottleneck_share: float) -> None:
        """Put blocks that split their channels unevenly in place of the backbone's (EOD)."""
        for number in BACKBONE_BLOCKS:
            block = self.stock[number]
            uneven = UnevenC2f(_out_channels(block), len(block.m), bottleneck_share)
            if self.keep_function and uneven.can_start_as(block):
                uneven.start_as(block)
                self.absorbed_layers.append(block)
            self.layers[number] = uneven

    def widen_stem(self) -> None:
        """Put a 1x1 convolution before the first layer (FER)."""
        stem = WideStem(self.stock[0], self.network.dropout)
        initialize_weights(stem)  # `start_as` depends on BatchNorm's final epsilon.
        if self.keep_function:
            stem.start_as(self.stock[0])
            self.absorbed_layers.append(self.stock[0])
        self.layers[0] = stem

    def add_dropout(self) -> None:
        """Add dropout after each stride-2 convolution (FER)."""
        in_backbone = () if self.network.backbone else BACKBONE_DOWNSAMPLERS
        for number in in_backbone + self.neck.downsamplers:
            self.layers[number] = nn.Sequential(self.layers[number], nn.Dropout(self.network.dropout))

    def deepen_head(self) -> None:
        """Add residual convolutions before the last layer of each box branch and class branch (EOD)."""
        head = self.stock[-1]
        for branch in [*head.cv2, *head.cv3]:
            for _ in range(self.network.head_convs):
                branch.insert(len(branch) - 1, ResidualConv(branch[-1].in_channels))

    def add_lateral_inhibition(self) -> None:
        """Add the lateral inhibition module after the backbone, before the neck or in its place (LIM)."""
        widths = [_out_channels(self.stock[number]) for number in BACKBONE_OUTPUTS]
        module = LateralInhibition(widths, round(LIM_WIDTH * self.width_scale), self.network.lim_steps)
        if self.keep_function and self.network.lim == "before":
            module.start_as_identity()
        self.layers["lim"] = module

        first_of_neck = BACKBONE_OUTPUTS[-1] + 1
        inputs: dict[LayerKey, list[LayerKey]] = {number: self.inputs[number] for number in range(first_of_neck)}
        inputs["lim"] = list(BACKBONE_OUTPUTS)
        level_keys: dict[LayerKey, LayerKey] = {}  # The layer that stands in for each of the backbone's outputs.
        for level, number in enumerate(BACKBONE_OUTPUTS):
            key = level_keys[number] = f"level{level}"
            self.layers[key] = Level(level)
            inputs[key] = ["lim"]

        if self.network.lim == "replace":
            head_number = len(self.stock) - 1
            inputs[head_number] = list(level_keys.values())
            self.neck_widths = dict(zip(level_keys.values(), widths, strict=True))
        else:
            for number in range(first_of_neck, len(self.stock)):
                inputs[number] = [level_keys.get(source, source) for source in self.inputs[number]]
        self.inputs = inputs

    def add_attention(self) -> None:
        """Add multi-scale attention after each of the neck's blocks (GEMA)."""
        for key, width in self.neck_widths.items():
            attention = MultiScaleAttention(width)
            if self.keep_function:
                attention.start_as_identity()
            self.layers[key] = nn.Sequential(self.layers[key], attention)

    def write_into(self, model: DetectionModel) -> None:
        """Number the layers in their order, and make them the model's."""
        numbers = {key: number for number, key in enumerate(self.inputs)}
        read_layers = set()
        for key, number in numbers.items():
            sources = [numbers.get(source, -1) for source in self.inputs[key]]  # The first layer reads the image.
            read_layers.update(sources)
            relative = [-1 if source == number - 1 else source for source in sources]
            _place_layer(self.layers[key], number, relative[0] if len(relative) == 1 else relative)
        model.model = nn.Sequential(*(self.layers[key] for key in numbers))
        model.save = sorted(read_layers - {-1})  # The forward pass keeps these layers' outputs.


def _place_layer(layer: nn.Module, number: int, reads: int | list[int]) -> None:
    """Set the attributes that Ultralytics' forward pass reads. In `reads`, -1 is the layer before."""
    layer.i = number
    layer.f = reads
    layer.type = type(layer).__name__
    layer.np = sum(parameter.numel() for parameter in layer.parameters())


@torch.no_grad()
def _output_widths(layers: nn.Sequential) -> list[int]:
    """Return the channels that each of a chain of layers gives, from the image on."""
    x = torch.zeros(1, 3, 64, 64)
    widths = []
    for layer in layers:
        x = layer(x)
        widths.append(x.shape[1])
    return widths


def _out_channels(block: nn.Module) -> int:
    """Return the channels of a block's last convolution, which is `cv3` in YOLOv5's and `cv2` in the other YOLOs'."""
    last: Conv = block if isinstance(block, Conv) else getattr(block, "cv3", block.cv2)
    return last.conv.out_channels


def _input_numbers(layer: nn.Module) -> list[LayerKey]:
    """Return the numbers of the layers that a stock layer reads. Its own -1 means the layer before."""
    sources = [layer.f] if isinstance(layer.f, int) else layer.f
    return [layer.i - 1 if source == -1 else source for source in sources]


def _replace_silu(model: nn.Module, activation: str) -> None:
    for module in list(model.modules()):
        if isinstance(getattr(module, "act", None), nn.SiLU):
            module.act = ACTIVATIONS[activation]()
