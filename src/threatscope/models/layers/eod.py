"""The two changes of YOLOv8-EOD: a backbone block that splits its channels unevenly, and a deeper head."""

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Bottleneck, C2f, Conv


class UnevenC2f(nn.Module):
    """C2f with `share` of its channels through the bottlenecks, and a 3x3 fusing Conv.

    It is no subclass of C2f, because Ultralytics' exporter rebinds `forward` on those.
    """

    def __init__(self, channels: int, depth: int, share: float) -> None:
        super().__init__()
        inner = max(8, min(channels - 8, 8 * round(channels * share / 8)))
        self.widths = (channels - inner, inner)
        self.enter = Conv(channels, channels)
        self.bottlenecks = nn.ModuleList(Bottleneck(inner, inner, e=1.0) for _ in range(depth))
        self.fuse = Conv(channels + depth * inner, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).split(self.widths, 1))
        for bottleneck in self.bottlenecks:
            parts.append(bottleneck(parts[-1]))
        return self.fuse(torch.cat(parts, 1))

    def can_start_as(self, stock: nn.Module) -> bool:
        return isinstance(stock, C2f) and self.widths[1] >= stock.c

    @torch.no_grad()
    def start_as(self, stock: C2f) -> None:
        """Compute what `stock` did.

        The channels that now enter the bottlenecks, and used to bypass them, come first in the bottlenecks'
        input. They ride along unread, and new channels feed nothing, until training gives them weights.
        """
        channels, inner = sum(self.widths), self.widths[1]
        old = slice(inner - stock.c, inner)
        self.enter.load_state_dict(stock.cv1.state_dict())
        for new, source in zip(self.bottlenecks, stock.m, strict=True):
            for conv, source_conv in ((new.cv1, source.cv1), (new.cv2, source.cv2)):
                conv.conv.weight[old] = 0
                conv.conv.weight[old, old] = source_conv.conv.weight
                for name in ("weight", "bias", "running_mean", "running_var"):
                    getattr(conv.bn, name)[old] = getattr(source_conv.bn, name)
        places = list(range(channels))
        for step in range(len(self.bottlenecks)):
            places += range(channels + step * inner + old.start, channels + (step + 1) * inner)
        self.fuse.conv.weight.zero_()
        self.fuse.conv.weight[:, places, 1, 1] = stock.cv2.conv.weight[:, :, 0, 0]
        self.fuse.bn.load_state_dict(stock.cv2.bn.state_dict())


class ResidualConv(nn.Module):
    """An extra head Conv. With its BatchNorm's scale at 0, it starts as an exact identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = Conv(channels, channels, 3)
        nn.init.zeros_(self.conv.bn.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x)
