"""A small detector of your own. Copy this file into a project's parts/ folder, and name it in params.yaml:

network: {path: "parts.custom_network:TinyNet", arguments: {width: 32}}
"""

import torch
from torch import nn
from torchvision.ops import box_convert, generalized_box_iou_loss, sigmoid_focal_loss

from threatscope import CandidateBatch, Loss, Model, best_classes

STRIDE = 8  # Each cell of this many pixels predicts one box, and a score for each class.


def block(inputs, outputs, stride=1, dilation=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class TinyNet(Model):
    def __init__(self, network, class_count, width=32):
        super().__init__()
        self.stem = nn.Sequential(block(3, width // 2, 2), block(width // 2, width, 2), block(width, 2 * width, 2))
        self.body = nn.Sequential(block(2 * width, 2 * width), block(2 * width, 2 * width, dilation=2))
        self.head = nn.Conv2d(2 * width, 4 + class_count, 1)
        nn.init.constant_(self.head.bias[4:], -4)  # Almost every cell is background.

    def forward(self, images):
        """Return each cell's centre (cells, 2), its box (B, cells, 4) and its logits (B, cells, classes)."""
        grid = self.head(self.body(self.stem(images)))
        rows, columns = torch.arange(grid.shape[2]), torch.arange(grid.shape[3])
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).reshape(-1, 2)
        centres = (centres.to(grid) + 0.5) * STRIDE
        cells = grid.flatten(2).transpose(1, 2)
        reach = cells[..., :4].clamp(max=4).exp() * STRIDE  # From the centre to the left, top, right and bottom.
        return centres, torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1), cells[..., 4:]

    def loss(self, batch, forward):
        centres, boxes, logits = forward(batch.images)
        targets = batch.targets
        true_centres = targets.boxes_cxcywh[:, :2] * batch.images.shape[-1]  # Training images are square.
        true_boxes = box_convert(targets.boxes_cxcywh, "cxcywh", "xyxy") * batch.images.shape[-1]
        # The four cells nearest to an object's centre are to find it.
        cells = torch.cdist(true_centres, centres).topk(4, largest=False).indices
        images = targets.image_indices[:, None]
        wanted = torch.zeros_like(logits)
        wanted[images, cells, targets.class_ids[:, None]] = 1
        count = max(cells.numel(), 1)
        class_loss = sigmoid_focal_loss(logits, wanted, alpha=0.5, reduction="sum") / count
        box_loss = generalized_box_iou_loss(boxes[images, cells], true_boxes[:, None].expand(-1, 4, -1), "sum") / count
        return Loss(class_loss + box_loss, {"cls_loss": class_loss.detach(), "box_loss": box_loss.detach()})

    def candidates(self, images):
        _, boxes, logits = self(images)
        scores, classes = best_classes(logits.sigmoid(), self.class_groups)
        return CandidateBatch(boxes.repeat(1, len(self.class_groups), 1), scores, classes)
