"""Exports a trained YOLO to ONNX, rewritten so that it computes the same with less work."""

from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import C2f, Detect, RepNCSPELAN4

from threatscope.models.candidates import CandidateBatch, best_classes
from threatscope.models.layers.attention import FoldedAttention, MultiScaleAttention
from threatscope.models.onnx_export import ExportedModel, export_main_graph, export_onnx
from threatscope.models.ultralytics.base import UltralyticsModel

BOXES_AT_ONCE = 12  # The batch of a box graph. An object lights up about ten cells.
PATCH_SIDE = 5  # In cells. A stock box branch has two 3x3 convolutions, so a box depends on no more than this.
STOCK_BRANCH_DEPTH = 3


def export_yolo(
    model: UltralyticsModel, image_size: int, silent_strides: Sequence[int], single_graph: bool
) -> ExportedModel:
    """Export a fused YOLO without the levels of `silent_strides`, or the layers that feed only those."""
    copy = model.copy_for_export()
    _simplify_blocks(copy)
    head = ExportHead(copy.model[-1], image_size, silent_strides, not single_graph, model.class_groups)
    copy.model[-1] = head
    main_graph = export_main_graph(_BytesInput(copy), head.output_names(), image_size, any_shape=True)

    box_graphs = {}
    if head.defers_boxes:
        for level in head.kept_levels:
            branch = PatchBoxBranch(head.box_branches[level])
            box_graphs[head.strides[level]] = export_onnx(branch, branch.example_inputs())
    return ExportedModel(
        main_graph, box_graphs, list(silent_strides), ["/attention/", "/doam/"], model.scopes_after_backbone()
    )


def _simplify_blocks(model: nn.Module) -> None:
    """Give blocks the forms that make a smaller graph."""
    for parent in list(model.modules()):
        if isinstance(parent, C2f | RepNCSPELAN4):
            parent.forward = parent.forward_split  # It has fixed widths, where `chunk` would compute them.
        for name, child in parent.named_children():
            if isinstance(child, MultiScaleAttention):
                # The name becomes a scope in the graph, by which these operations are kept out of INT8.
                setattr(parent, name, nn.Sequential(OrderedDict(attention=FoldedAttention(child))))


class _BytesInput(nn.Module):
    """Runs a model on one image of (1, H, W, 3) RGB bytes."""

    def __init__(self, model: UltralyticsModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, rgb: Tensor) -> tuple[Tensor, ...]:
        return self.model(self.model.normalise(rgb.permute(0, 3, 1, 2)))


class ExportHead(nn.Module):
    """Ultralytics' Detect or Segment head for one image, with the cells' centres looked up instead of computed.

    With `defer_boxes` it gives each level's features in place of boxes if it can, and `PatchBoxBranch` finishes them.
    """

    def __init__(
        self,
        head: Detect,
        image_size: int,
        silent_strides: Sequence[int],
        defer_boxes: bool,
        class_groups: list[list[int]],
    ) -> None:
        super().__init__()
        self.head = head
        self.f, self.i = head.f, head.i  # Ultralytics' forward pass reads a layer's inputs and number from these.
        self.class_groups = class_groups
        branches = head.one2one if head.end2end else head.one2many
        self.box_branches = branches["box_head"]
        self.class_branches = branches["cls_head"]
        self.strides = [int(stride) for stride in head.stride]
        self.kept_levels = [level for level, stride in enumerate(self.strides) if stride not in silent_strides]
        self.has_masks = hasattr(head, "proto")
        # A deeper branch sees so far that its patches would cost as much as the whole map.
        self.defers_boxes = defer_boxes and len(self.box_branches[0]) == STOCK_BRANCH_DEPTH and not self.has_masks
        steps = torch.arange(image_size // min(self.strides)) + 0.5
        x, y = torch.meshgrid(steps, steps, indexing="xy")
        self.centres_xyxy = torch.stack([x, y, x, y], 2)  # (rows, columns, 4), in cells

    def output_names(self) -> list[str]:
        """Return the names of what `forward` returns."""
        if self.defers_boxes:
            return ["scores", "classes", *(f"features_{self.strides[level]}" for level in self.kept_levels)]
        return list(CandidateBatch._fields if self.has_masks else CandidateBatch._fields[:3])

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        def by_cell(branches: nn.ModuleList, level: int) -> Tensor:
            branch = branches[level]
            return branch(features[level]).permute(0, 2, 3, 1).reshape(-1, branch[-1].out_channels)

        logits = torch.cat([by_cell(self.class_branches, level) for level in self.kept_levels])
        logits, classes = best_classes(logits, self.class_groups)
        if self.defers_boxes:
            channels_last = (features[level].permute(0, 2, 3, 1).squeeze(0) for level in self.kept_levels)
            return logits.sigmoid(), classes, *channels_last

        boxes = []
        for level in self.kept_levels:
            centres = self.centres_xyxy[: features[level].shape[2], : features[level].shape[3]].reshape(-1, 4)
            offsets = _corner_offsets(by_cell(self.box_branches, level), self.head.reg_max)
            boxes.append((centres + offsets) * self.strides[level])
        group_count = len(self.class_groups)  # Each cell is a candidate once for each group.
        if not self.has_masks:
            return torch.cat(boxes * group_count), logits.sigmoid(), classes
        coefficients = torch.cat([by_cell(self.head.cv4, level) for level in self.kept_levels] * group_count)
        return torch.cat(boxes * group_count), logits.sigmoid(), classes, coefficients, self.head.proto(features[0])[0]


class PatchBoxBranch(nn.Module):
    """A level's box branch, run on the 5x5 patches around a few cells. Almost no cell's box is ever looked at."""

    def __init__(self, branch: nn.Sequential) -> None:
        super().__init__()
        self.first, self.second, self.last = deepcopy(branch)
        self.first.conv.padding = (0, 0)
        self.second.conv.padding = (0, 0)

    def example_inputs(self) -> tuple[Tensor, Tensor]:
        """Return inputs of the shapes that the exported graph takes."""
        shape = (BOXES_AT_ONCE, PATCH_SIDE, PATCH_SIDE)
        return torch.zeros(*shape, self.first.conv.in_channels), torch.ones(shape)

    def forward(self, patches: Tensor, inside: Tensor) -> Tensor:
        """Turn (N, 5, 5, C) patches into (N, 4) corners around their middle cells' centres, in cells.

        `inside` is (N, 5, 5). It is 0 beyond the map's edge, where each convolution would have seen its padding.
        """
        x = self.first(patches.permute(0, 3, 1, 2) * inside[:, None]) * inside[:, None, 1:4, 1:4]
        return _corner_offsets(self.last(self.second(x)), self.last.out_channels // 4)


def _corner_offsets(sides: Tensor, bins: int) -> Tensor:
    """Decode a box branch's (N, 4 * bins) output into (N, 4) corners around each cell's centre, in cells."""
    # The signs go in before the sum, because OpenVINO fuses a product after a sum wrongly.
    signs = torch.tensor([-1.0, -1, 1, 1])[:, None]
    sides = sides.reshape(-1, 4, bins)
    if bins == 1:  # The branch gives the distances themselves.
        return (sides * signs).sum(2)
    return (sides.softmax(2) * (torch.arange(bins) * signs)).sum(2)
