"""Fits a head, with its levels from fine to coarse, to the size of the objects."""

import torch
from torch import Tensor, nn

SILENCE = -20.0  # The logit of a level that is not in use.


@torch.no_grad()
def keep_finest_level(model: nn.Module) -> dict[str, Tensor]:
    """Silence the other levels, and take out the layers that feed only them. Small objects teach them nothing.

    Returns the whole network's state. Updated with that of `model`, it predicts what `model` does.
    """
    head = model.model[-1]
    for branches in class_branches(head):
        for branch in branches[1:]:
            branch[-1].weight.zero_()
            branch[-1].bias.fill_(SILENCE)
    whole = model.state_dict()

    head.f, head.nl = head.f[:1], 1
    needed = {head.i}
    for layer in reversed(list(model.model)):
        if layer.i in needed:
            sources = [layer.f] if isinstance(layer.f, int) else layer.f
            needed |= {layer.i + source if source < 0 else source for source in sources}
        else:
            model.model[layer.i] = gap = nn.Identity()
            gap.i, gap.f = layer.i, -1
    return whole


@torch.no_grad()
def start_boxes_small(model: nn.Module) -> None:
    """Stock boxes start 15 cells wide. So little of one lies on a small object that its cells are hardly taught."""
    head = model.model[-1]
    for branch in [*head.cv2, *getattr(head, "one2one_cv2", [])] if head.reg_max > 1 else []:
        branch[-1].bias.copy_(-0.5 * torch.arange(head.reg_max).repeat(4))  # About 3 cells.


def class_branches(head: nn.Module) -> list[nn.ModuleList]:
    """Each has a branch for each level. YOLOv10 and YOLO26 have two sets, and RT-DETR has none."""
    return [getattr(head, name) for name in ("cv3", "one2one_cv3") if hasattr(head, name)]
