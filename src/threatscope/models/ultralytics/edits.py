"""Turns a stock YOLOv8 or YOLOv5 into one of the papers' networks.

Ultralytics' YAML parser cannot name our layers, and it matches weights by name, so an inserted layer would
lose most of a donor. Editing a network that is built and loaded avoids both.
"""

from dataclasses import dataclass

from torch import nn
from ultralytics.nn.modules import Conv, RepNCSPELAN4
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.torch_utils import initialize_weights

from threatscope.config.networks import Network
from threatscope.models.layers.attention import MultiScaleAttention
from threatscope.models.layers.eod import ResidualConv, UnevenC2f
from threatscope.models.layers.fer import WideStem
from threatscope.models.layers.lim import LateralInhibition, Level

BACKBONE_BLOCKS = (2, 4, 6, 8)
BACKBONE_OUTPUTS = (4, 6, 9)
BACKBONE_STRIDES = (0, 1, 3, 5, 7)


@dataclass(frozen=True)
class Neck:
    blocks: tuple[int, int, int, int]
    strides: tuple[int, int]


NECKS = {"yolov8": Neck((12, 15, 18, 21), (16, 19)), "yolov5": Neck((13, 17, 20, 23), (18, 21))}

# RepNCSPELAN4's (c3, c4, n) at size n. The paper gives no layout; both of these agree with its GFLOPs.
GELAN_BACKBONE = {2: (64, 32, 3), 4: (128, 64, 3), 6: (256, 128, 3), 8: (256, 128, 3)}
GELAN_NECK = (256, 128, 1)
LIM_WIDTH = 64

ACTIVATIONS = {"relu": nn.ReLU, "hardswish": nn.Hardswish, "leaky-relu": lambda: nn.LeakyReLU(0.1)}


def apply_switches(model: DetectionModel, network: Network, keep_function: bool) -> list[nn.Module]:
    """Apply `network`'s switches. With `pretrained`, new parts start so as to keep the model's function.

    Returns the stock layers that are gone, but whose weights live on in the layers that replaced them.
    """
    if network.base not in NECKS:
        return []
    stock = list(model.model)
    transplanted = []
    neck = NECKS[network.base]
    scale = model.yaml["scales"][network.size][1] / model.yaml["scales"]["n"][1]
    # Layers by their stock index, and what each reads, while layers come and go.
    layers: dict[int | str, nn.Module] = dict(enumerate(stock))
    sources = {index: _absolute(layer.f, index) for index, layer in enumerate(stock)}

    if network.gelan:
        layout = GELAN_BACKBONE if network.gelan == "backbone" else {neck.blocks[1]: GELAN_NECK}
        for index, (outer, inner, depth) in layout.items():
            block = stock[index]
            shape = block.cv1.conv.in_channels, _width(block), round(outer * scale), round(inner * scale)
            layers[index] = RepNCSPELAN4(*shape, depth)
    if network.bottleneck_share:
        for index in BACKBONE_BLOCKS:
            block = stock[index]
            layers[index] = uneven = UnevenC2f(_width(block), len(block.m), network.bottleneck_share)
            if keep_function and uneven.can_start_as(block):
                uneven.start_as(block)
                transplanted.append(block)
    if network.fer_stem:
        layers[0] = stem = WideStem(stock[0], network.dropout)
        initialize_weights(stem)
        if keep_function:
            stem.start_as(stock[0])
            transplanted.append(stock[0])
    if network.dropout:
        for index in BACKBONE_STRIDES + neck.strides:
            layers[index] = nn.Sequential(layers[index], nn.Dropout(network.dropout))
    for branch in [*stock[-1].cv2, *stock[-1].cv3]:
        for _ in range(network.head_convs):
            branch.insert(len(branch) - 1, ResidualConv(branch[-1].in_channels))

    widths = {index: _width(stock[index]) for index in BACKBONE_OUTPUTS}
    attended: dict[int | str, int] = {index: _width(stock[index]) for index in neck.blocks}
    graph: dict[int | str, list[int | str]] = {index: list(read) for index, read in sources.items()}
    if network.lim:
        layers["lim"] = lim = LateralInhibition(list(widths.values()), round(LIM_WIDTH * scale), network.lim_steps)
        if keep_function and network.lim == "before":
            lim.start_as_identity()
        levels = {index: f"level{level}" for level, index in enumerate(BACKBONE_OUTPUTS)}
        layers.update({name: Level(level) for level, name in enumerate(levels.values())})
        graph = _with_lim(sources, levels, replace=network.lim == "replace")
        if network.lim == "replace":
            attended = {name: widths[index] for index, name in levels.items()}
    if network.attention:
        for key, width in attended.items():
            attention = MultiScaleAttention(width)
            if keep_function:
                attention.start_as_identity()
            layers[key] = nn.Sequential(layers[key], attention)

    _wire(model, layers, graph)
    if network.activation in ACTIVATIONS:
        for module in list(model.modules()):
            if isinstance(getattr(module, "act", None), nn.SiLU):
                module.act = ACTIVATIONS[network.activation]()
    initialize_weights(model)
    return transplanted


def _width(block: nn.Module) -> int:
    """The channels that a stock block puts out: those of its fusing Conv."""
    fusing: Conv = getattr(block, "cv3", block.cv2)
    return fusing.conv.out_channels


def _absolute(read: int | list[int], index: int) -> list[int]:
    return [index - 1 if source == -1 else source for source in ([read] if isinstance(read, int) else read)]


def _with_lim(sources: dict[int, list[int]], levels: dict[int, str], replace: bool) -> dict[int | str, list[int | str]]:
    """The graph with the module after the backbone, feeding either the neck or the head."""
    end = BACKBONE_OUTPUTS[-1]
    graph: dict[int | str, list[int | str]] = {index: list(sources[index]) for index in range(end + 1)}
    graph["lim"] = list(levels)
    for name in levels.values():
        graph[name] = ["lim"]
    if replace:
        graph[max(sources)] = list(levels.values())
    else:
        for index in range(end + 1, len(sources)):
            graph[index] = [levels.get(source, source) for source in sources[index]]
    return graph


def _wire(model: DetectionModel, layers: dict[int | str, nn.Module], graph: dict[int | str, list[int | str]]) -> None:
    """Number the layers in the graph's order, and set what Ultralytics' forward pass reads off each."""
    places = {key: place for place, key in enumerate(graph)}
    for key, place in places.items():
        layer = layers[key]
        read = [-1 if (at := places.get(source, -1)) == place - 1 else at for source in graph[key]]
        layer.i, layer.f = place, read[0] if len(read) == 1 else read
        layer.type, layer.np = type(layer).__name__, sum(weight.numel() for weight in layer.parameters())
    model.model = nn.Sequential(*(layers[key] for key in graph))
    model.save = sorted({places[source] for read in graph.values() for source in read if source in places})
