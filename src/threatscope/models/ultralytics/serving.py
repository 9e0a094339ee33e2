"""A trained network, rewritten to compute the same with less work, for export as a graph."""

from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.modules import C2f, Detect, RepNCSPELAN4

from threatscope.models.layers.attention import MultiScaleAttention
from threatscope.models.ultralytics.outputs import CandidateBatch, best_classes, candidates


class Served(nn.Module):
    """(1, H, W, 3) RGB bytes in, and the `outputs` for that one image out. `model` is fused already.

    The levels whose strides are `silent` are left out, and with them the layers that feed nothing else. With
    `late_boxes`, a head that allows it gives its levels' features instead of boxes, for `BoxesAt` to finish.
    """

    def __init__(self, model: nn.Module, image_size: int, silent: Sequence[int] = (), late_boxes: bool = False) -> None:
        super().__init__()
        self.model = model = deepcopy(model).cpu().to(memory_format=torch.contiguous_format)
        for parent in list(model.modules()):
            if isinstance(parent, C2f | RepNCSPELAN4):
                parent.forward = parent.forward_split  # Fixed widths, where `chunk` would compute them.
            for name, child in parent.named_children():
                if isinstance(child, MultiScaleAttention):
                    # The name reaches the graph, where it keeps these operations out of INT8.
                    setattr(parent, name, nn.Sequential(OrderedDict(attention=FoldedAttention(child))))
        self.outputs = list(CandidateBatch._fields[: 5 if model.network.segment else 3])
        self.box_heads: dict[int, BoxesAt] = {}
        if isinstance(model.model[-1], Detect):
            model.model[-1] = head = LeanHead(model.model[-1], image_size, silent, late_boxes, model.class_groups)
            if head.late_boxes:
                self.box_heads = {head.strides[at]: BoxesAt(head.box_branches[at]) for at in head.kept}
                self.outputs = [*self.outputs[1:], *(f"features_{stride}" for stride in self.box_heads)]

    def forward(self, rgb: Tensor) -> tuple[Tensor, ...]:
        images = rgb.permute(0, 3, 1, 2).float() / 255
        if isinstance(self.model.model[-1], LeanHead):
            return self.model(images)
        return tuple(part[0] for part in candidates(self.model, images) if part is not None)


class LeanHead(nn.Module):
    """Ultralytics' Detect or Segment for one image, with the cells' centres looked up instead of computed."""

    def __init__(
        self, head: Detect, image_size: int, silent: Sequence[int], late_boxes: bool, class_groups: list[list[int]]
    ) -> None:
        super().__init__()
        self.class_groups = class_groups
        self.head, self.f, self.i = head, head.f, head.i
        branches = head.one2one if head.end2end else head.one2many
        self.box_branches, self.class_branches = branches["box_head"], branches["cls_head"]
        self.strides = [int(stride) for stride in head.stride]
        self.kept = [place for place, stride in enumerate(self.strides) if stride not in silent]
        # A deeper branch sees so far that its patches would cost as much as the whole map.
        self.late_boxes = late_boxes and len(self.box_branches[0]) == 3 and not hasattr(head, "proto")
        steps = torch.arange(image_size // min(self.strides)) + 0.5
        self.centres = torch.stack(torch.meshgrid(steps, steps, indexing="xy") * 2, 2)

    def forward(self, levels: Sequence[Tensor]) -> tuple[Tensor, ...]:
        def by_cell(branches: nn.ModuleList, at: int) -> Tensor:
            return branches[at](levels[at]).permute(0, 2, 3, 1).reshape(-1, branches[at][-1].out_channels)

        logits = torch.cat([by_cell(self.class_branches, at) for at in self.kept])
        logits, classes = best_classes(logits, self.class_groups)
        if self.late_boxes:
            return logits.sigmoid(), classes, *(levels[at].permute(0, 2, 3, 1).squeeze(0) for at in self.kept)
        boxes = []
        for at in self.kept:
            centres = self.centres[: levels[at].shape[2], : levels[at].shape[3]].reshape(-1, 4)
            offsets = _offsets(by_cell(self.box_branches, at), self.head.reg_max)
            boxes.append((centres + offsets) * self.strides[at])
        boxes *= len(self.class_groups)
        if not hasattr(self.head, "proto"):
            return torch.cat(boxes), logits.sigmoid(), classes
        coefficients = torch.cat([by_cell(self.head.cv4, at) for at in self.kept] * len(self.class_groups))
        return torch.cat(boxes), logits.sigmoid(), classes, coefficients, self.head.proto(levels[0])[0]


class BoxesAt(nn.Module):
    """A level's box branch on the 5x5 patches about a few cells. Almost no cell's box is ever looked at."""

    def __init__(self, branch: nn.Sequential) -> None:
        super().__init__()
        self.first, self.second, self.last = deepcopy(branch)
        self.first.conv.padding = self.second.conv.padding = (0, 0)

    def example(self, cells: int) -> tuple[Tensor, Tensor]:
        return torch.zeros(cells, 5, 5, self.first.conv.in_channels), torch.ones(cells, 5, 5)

    def forward(self, patches: Tensor, inside: Tensor) -> Tensor:
        """`inside` is 0 beyond the map's edge, where each Conv would have seen its padding."""
        x = self.first(patches.permute(0, 3, 1, 2) * inside[:, None]) * inside[:, None, 1:4, 1:4]
        return _offsets(self.last(self.second(x)), self.last.out_channels // 4)


def _offsets(sides: Tensor, bins: int) -> Tensor:
    """A box branch's output as (N, 4) corners about each cell's centre, in cells."""
    # The signs go in before the sum. OpenVINO fuses a product after it wrongly.
    distances = (torch.arange(bins) if bins > 1 else torch.ones(1)) * torch.tensor([-1.0, -1, 1, 1])[:, None]
    sides = sides.reshape(-1, 4, bins)
    return ((sides.softmax(2) if bins > 1 else sides) * distances).sum(2)


class FoldedAttention(nn.Module):
    """`MultiScaleAttention` on whole maps, without moving its groups into the batch.

    The mean of u is the norm's bias, so its shares are constant and fold into the 3x3 Conv. Only the mean of v is
    then left to find, and it follows from the sums of z's rows and columns.
    """

    @torch.no_grad()
    def __init__(self, source: MultiScaleAttention) -> None:
        super().__init__()
        groups, width = source.groups, source.local.in_channels
        self.shape, self.eps = (groups, width), source.norm.eps

        def across_groups(weight: Tensor) -> Tensor:
            return torch.block_diag(*[weight] * groups)[..., None, None]

        shares = source.norm.bias.softmax(0)
        self.profile = across_groups(source.profile.weight[..., 0, 0]), source.profile.bias.repeat(groups)
        self.norm = source.norm.weight.repeat(groups), source.norm.bias.repeat(groups)
        self.local = source.local.weight.repeat(groups, 1, 1, 1), source.local.bias.repeat(groups)
        self.folded = torch.einsum("o,oihw->ihw", shares, source.local.weight).repeat(groups, 1, 1)[:, None]
        self.total = across_groups(torch.ones(width, width)), (shares @ source.local.bias).repeat(groups * width)

    def forward(self, z: Tensor) -> Tensor:
        groups, width = self.shape
        rows, columns = z.mean(3, keepdim=True), z.mean(2, keepdim=True)
        gates = (functional.conv2d(profile, *self.profile).sigmoid() for profile in (rows, columns))
        u = functional.instance_norm(z * next(gates) * next(gates), None, None, *self.norm, eps=self.eps)
        taps = _tap_sums(_tap_sums(z, 3), 2) / (z.shape[2] * z.shape[3])
        v_mean = functional.conv2d(taps, *self.local, groups=groups)
        shares = v_mean.reshape(groups, width).softmax(1).reshape(1, groups * width, 1, 1)
        mixed = functional.conv2d(z, self.folded, padding=1, groups=groups * width) + shares * u
        return z * functional.conv2d(mixed, *self.total).sigmoid()


def _tap_sums(x: Tensor, dim: int) -> Tensor:
    """What each of a padded kernel's three taps sees along `dim`: all but the last, all, and all but the first."""
    total = x.sum(dim, keepdim=True)
    return torch.cat([total - x.select(dim, -1).unsqueeze(dim), total, total - x.narrow(dim, 0, 1)], dim)
