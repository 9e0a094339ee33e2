"""The stem of BWFER-YOLOv8: a 1x1 Conv that widens the image to 8 channels."""

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Conv

WIDTH = 8


class WideStem(nn.Module):
    """Takes the place of a network's first Conv, `stock`."""

    def __init__(self, stock: Conv, dropout: float) -> None:
        super().__init__()
        shape = stock.conv
        self.widen = Conv(3, WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.first = Conv(WIDTH, shape.out_channels, shape.kernel_size[0], shape.stride[0], shape.padding[0])

    def forward(self, x: Tensor) -> Tensor:
        return self.first(self.dropout(self.widen(x)))

    @torch.no_grad()
    def start_as(self, stock: Conv) -> None:
        """Compute what `stock` did, by x = SiLU(x) - SiLU(-x). The two spare channels start unread."""
        norm = self.widen.bn
        self.widen.conv.weight[:6, :, 0, 0] = torch.cat([torch.eye(3), -torch.eye(3)])
        norm.running_var.fill_(1 - norm.eps)
        weight = stock.conv.weight
        self.first.conv.weight.zero_()
        self.first.conv.weight[:, :6] = torch.cat([weight, -weight], 1)
        self.first.bn.load_state_dict(stock.bn.state_dict())
