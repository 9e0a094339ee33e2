"""The lateral inhibition module (Tao et al. 2021). The equations are reconstructed from the paper's prose."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.modules import Conv

# An exported graph takes images of any size, so it needs enough doublings for the largest: 4096 px, stride 8.
_EXPORT_REACH = 512


def running_max(x: Tensor, dim: int, backwards: bool = False) -> Tensor:
    """Return the largest value so far along `dim`, counting from its start, or from its end if `backwards`."""
    if not torch.onnx.is_in_onnx_export():
        return x.flip(dim).cummax(dim).values.flip(dim) if backwards else x.cummax(dim).values
    # ONNX has no cummax. Doubling the reach each time, with the edge as padding, gives the same values.
    # Nothing is flipped, because OpenVINO loses track of a flipped axis's length.
    positions = torch.arange(x.shape[dim], device=x.device)
    reach = 1
    while reach < _EXPORT_REACH:
        behind = (positions + reach).minimum(positions[-1]) if backwards else (positions - reach).clamp(min=0)
        x = torch.maximum(x, x.index_select(dim, behind))
        reach *= 2
    return x


def boundary_scans(x: Tensor) -> Tensor:
    """Turn (B, C, H, W) into (B, 5C, H, W): x, then its running maxima from the left, right, top and bottom."""
    scans = [x]
    for dim in (3, 2):
        scans += [running_max(x, dim), running_max(x, dim, backwards=True)]
    return torch.cat(scans, 1)


class LateralInhibition(nn.Module):
    """Takes the backbone's maps, fine to coarse, and returns maps of the same shapes."""

    def __init__(self, channels: list[int], width: int, steps: str, sides_halve: bool = True) -> None:
        """`steps` is "top-down", "both" for the bottom-up pass too, or "boundary" for boundary activation as well.

        Without `sides_halve`, a map's side need not be exactly half of the one before.
        """
        super().__init__()
        self.sides_halve = sides_halve
        self.lateral = nn.ModuleList(Conv(count, width) for count in channels)
        self.smooth = nn.ModuleList(Conv(width, width, 3) for _ in channels)
        self.boundary = nn.ModuleList()
        if steps == "boundary":
            self.boundary.extend(Conv(5 * width, width) for _ in channels)
        # Each level has a chain of stride-2 Convs, whose mth output is added to the level that is m coarser.
        self.chains = nn.ModuleList()
        if steps != "top-down":
            for level in range(len(channels)):
                self.chains.append(nn.ModuleList(Conv(width, width, 3, 2) for _ in channels[level + 1 :]))
        self.out = nn.ModuleList(Conv(width, count) for count in channels)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        maps = [lateral(x) for lateral, x in zip(self.lateral, features, strict=True)]
        # Dense top-down pass: each level gains all the coarser ones.
        for level in reversed(range(len(maps))):
            for distance, coarser in enumerate(maps[level + 1 :], 1):
                if self.sides_halve:  # A fixed factor makes a simpler graph for inputs of any size.
                    enlarged = functional.interpolate(coarser, scale_factor=2.0**distance)
                else:
                    enlarged = functional.interpolate(coarser, size=maps[level].shape[2:])
                maps[level] = maps[level] + enlarged
            maps[level] = self.smooth[level](maps[level])
        for level, boundary in enumerate(self.boundary):
            maps[level] = boundary(boundary_scans(maps[level]))
        # Dense bottom-up pass: each level gains all the finer ones.
        for level, chain in enumerate(self.chains):
            x = maps[level]
            for target, down in enumerate(chain, level + 1):
                x = down(x)
                maps[target] = maps[target] + x
        return [out(x) + skip for out, x, skip in zip(self.out, maps, features, strict=True)]

    def start_as_identity(self) -> None:
        """Make the module return its input, so that pretrained layers downstream keep working."""
        for out in self.out:
            nn.init.zeros_(out.bn.weight)


class Level(nn.Module):
    """Picks one map out of a list, so that later layers can read it as a layer's output."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self.level = level

    def forward(self, maps: list[Tensor]) -> Tensor:
        return maps[self.level]
