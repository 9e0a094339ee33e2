"""The two changes of YOLOv8-EOD: a backbone block that splits its channels unevenly, and a deeper head."""

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Bottleneck, C2f, Conv

CHANNEL_STEP = 8  # Each part of the split is a multiple of this.


class UnevenC2f(nn.Module):
    """C2f with `share` of its channels through the bottlenecks, and a 3x3 fusing Conv.

    It is no subclass of C2f, because Ultralytics' exporter rebinds `forward` on those.
    """

    def __init__(self, channels: int, depth: int, share: float) -> None:
        super().__init__()
        inner = CHANNEL_STEP * round(channels * share / CHANNEL_STEP)
        inner = max(CHANNEL_STEP, min(channels - CHANNEL_STEP, inner))
        self.widths = (channels - inner, inner)  # Those that bypass the bottlenecks, and those that enter them.
        self.enter = Conv(channels, channels)
        self.bottlenecks = nn.ModuleList(Bottleneck(inner, inner, e=1.0) for _ in range(depth))
        self.fuse = Conv(channels + depth * inner, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).split(self.widths, 1))
        for bottleneck in self.bottlenecks:
            parts.append(bottleneck(parts[-1]))
        return self.fuse(torch.cat(parts, 1))

    def can_start_as(self, stock: nn.Module) -> bool:
        """Tell whether `stock` is a C2f whose bottlenecks are no wider than these."""
        return isinstance(stock, C2f) and self.widths[1] >= stock.c

    @torch.no_grad()
    def start_as(self, stock: C2f) -> None:
        """Set the weights so that this block computes what `stock` does.

        The bottlenecks here are wider. Their first channels are those that bypass the bottlenecks in `stock`. These
        ride along unread, and the new output channels feed nothing, until training gives them weights.
        """
        channels = sum(self.widths)
        inner = self.widths[1]
        old = slice(inner - stock.c, inner)  # Where the stock bottlenecks' channels lie among ours.
        self.enter.load_state_dict(stock.cv1.state_dict())
        for bottleneck, stock_bottleneck in zip(self.bottlenecks, stock.m, strict=True):
            for conv, stock_conv in ((bottleneck.cv1, stock_bottleneck.cv1), (bottleneck.cv2, stock_bottleneck.cv2)):
                conv.conv.weight[old] = 0
                conv.conv.weight[old, old] = stock_conv.conv.weight
                for name in ("weight", "bias", "running_mean", "running_var"):
                    getattr(conv.bn, name)[old] = getattr(stock_conv.bn, name)

        stock_inputs = list(range(channels))  # The fusing Conv's input channels that the stock one has too.
        for index in range(len(self.bottlenecks)):
            start = channels + index * inner
            stock_inputs += range(start + old.start, start + old.stop)
        self.fuse.conv.weight.zero_()
        self.fuse.conv.weight[:, stock_inputs, 1, 1] = stock.cv2.conv.weight[:, :, 0, 0]  # The 3x3 kernel's centre.
        self.fuse.bn.load_state_dict(stock.cv2.bn.state_dict())


class ResidualConv(nn.Module):
    """An extra head Conv. With its BatchNorm's scale at 0, it starts as an exact identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = Conv(channels, channels, 3)
        nn.init.zeros_(self.conv.bn.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x)
