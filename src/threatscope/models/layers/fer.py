"""The stem of BWFER-YOLOv8: a 1x1 Conv that widens the image to 8 channels."""

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Conv

WIDTH = 8


class WideStem(nn.Module):
    """A 1x1 Conv, dropout, and a Conv like `stock`, which is the first layer that this replaces."""

    def __init__(self, stock: Conv, dropout: float) -> None:
        super().__init__()
        old = stock.conv
        self.widen = Conv(3, WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.first = Conv(WIDTH, old.out_channels, old.kernel_size[0], old.stride[0], old.padding[0])

    def forward(self, x: Tensor) -> Tensor:
        return self.first(self.dropout(self.widen(x)))

    @torch.no_grad()
    def start_as(self, stock: Conv) -> None:
        """Set the weights so that this stem computes what `stock` does.

        Six channels carry RGB and its negative, and x = SiLU(x) - SiLU(-x). The other two start unread.
        """
        norm = self.widen.bn
        self.widen.conv.weight[:6, :, 0, 0] = torch.cat([torch.eye(3), -torch.eye(3)])
        norm.running_var.fill_(1 - norm.eps)  # BatchNorm then divides by exactly 1.
        weight = stock.conv.weight
        self.first.conv.weight.zero_()
        self.first.conv.weight[:, :6] = torch.cat([weight, -weight], 1)
        self.first.bn.load_state_dict(stock.bn.state_dict())
