"""Fits the weights of a YOLO with three levels to the P2 layout, which has a fourth for tiny objects."""

import re
from dataclasses import replace

from threatscope.models.pretrained import PretrainedWeights

P2_STRIDE = 4
INSERTED_LAYERS = 6  # Three go down to stride 4, and three come back up to stride 8.
LAYERS_AFTER_INSERT = 7  # Two steps up of three layers each, and the head.


def move_weights_to_p2_layout(pretrained: PretrainedWeights, layer_count: int) -> PretrainedWeights:
    """Renumber a three-level network's last layers and head branches, for a P2 layout of `layer_count` layers.

    Weights are matched by name, so the inserted layers would otherwise lose all that come after them.
    """
    old_head = layer_count - 1 - INSERTED_LAYERS
    numbers = [int(match[1]) for name in pretrained.tensors if (match := re.match(r"model\.(\d+)\.", name))]
    if max(numbers, default=0) != old_head:
        return pretrained

    def moved(name: str) -> str:
        match = re.fullmatch(r"model\.(\d+)\.(.*)", name)
        if not match or int(match[1]) <= old_head - LAYERS_AFTER_INSERT:
            return name
        rest = match[2]
        if int(match[1]) == old_head:  # Each branch serves the same stride as before, which is one level further on.
            rest = re.sub(r"^(\w*cv\d)\.(\d)", lambda branch: f"{branch[1]}.{int(branch[2]) + 1}", rest)
        return f"model.{int(match[1]) + INSERTED_LAYERS}.{rest}"

    return replace(pretrained, tensors={moved(name): tensor for name, tensor in pretrained.tensors.items()})
