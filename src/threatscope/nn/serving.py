"""A trained network, rewritten to compute the same with less work, for export as a graph."""

from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.modules import C2f, Detect, RepNCSPELAN4

from threatscope.nn.attention import MultiScaleAttention
from threatscope.nn.outputs import candidates


class Served(nn.Module):
    """(1, H, W, 3) RGB bytes in; the fields of `Candidates` for that one image out. `model` is fused already."""

    def __init__(self, model: nn.Module, image_size: int) -> None:
        super().__init__()
        self.model = model = deepcopy(model).cpu().to(memory_format=torch.contiguous_format)
        for parent in list(model.modules()):
            if isinstance(parent, C2f | RepNCSPELAN4):
                parent.forward = parent.forward_split  # Fixed widths, where `chunk` would compute them.
            for name, child in parent.named_children():
                if isinstance(child, MultiScaleAttention):
                    # The name reaches the graph, where it keeps these operations out of INT8.
                    setattr(parent, name, nn.Sequential(OrderedDict(attention=FoldedAttention(child))))
        head = model.model[-1]
        self.lean = isinstance(head, Detect)
        if self.lean:
            model.model[-1] = LeanHead(head, image_size)

    def forward(self, rgb: Tensor) -> tuple[Tensor, ...]:
        images = rgb.permute(0, 3, 1, 2).float() / 255
        if self.lean:
            return self.model(images)
        return tuple(part[0] for part in candidates(self.model, images) if part is not None)


class LeanHead(nn.Module):
    """Ultralytics' Detect or Segment for one image, with the cells' centres looked up instead of computed."""

    def __init__(self, head: Detect, image_size: int) -> None:
        super().__init__()
        self.head, self.f, self.i = head, head.f, head.i
        self.strides = [int(stride) for stride in head.stride]
        steps = torch.arange(image_size // min(self.strides)) + 0.5
        self.centres = torch.stack(torch.meshgrid(steps, steps, indexing="xy") * 2, 2)
        # The signs go in before the sum. OpenVINO fuses a product after it wrongly.
        distances = torch.arange(head.reg_max) if head.reg_max > 1 else torch.ones(1)
        self.bins = distances * torch.tensor([-1.0, -1, 1, 1])[:, None]

    def forward(self, levels: Sequence[Tensor]) -> tuple[Tensor, ...]:
        head = self.head
        branches = head.one2one if head.end2end else head.one2many

        def by_cell(by_level: nn.ModuleList) -> list[Tensor]:
            return [
                branch(level).permute(0, 2, 3, 1).reshape(-1, branch[-1].out_channels)
                for branch, level in zip(by_level, levels, strict=True)
            ]

        boxes = []
        for level, sides, stride in zip(levels, by_cell(branches["box_head"]), self.strides, strict=True):
            bins = sides.reshape(-1, 4, head.reg_max)
            offsets = ((bins.softmax(2) if head.reg_max > 1 else bins) * self.bins).sum(2)
            boxes.append((self.centres[: level.shape[2], : level.shape[3]].reshape(-1, 4) + offsets) * stride)
        logits, classes = torch.cat(by_cell(branches["cls_head"])).max(1)
        masks = (torch.cat(by_cell(head.cv4)), head.proto(levels[0])[0]) if hasattr(head, "proto") else ()
        return torch.cat(boxes), logits.sigmoid(), classes, *masks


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
