"""Any of timm's image classifiers as a detector's backbone.

A stride that the classifier lacks is made from its nearest map. For a plain ViT, that is the simple feature pyramid of
ViTDet (Li et al. 2022), with one deconvolution for each finer level.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from threatscope.core.errors import ThreatscopeError
from threatscope.models.layers.doam import DeOcclusionAttention
from threatscope.models.pretrained import PretrainedWeights
from threatscope.models.timm_models import create_feature_extractor, feature_extractor_weights, pretrained_config

TRIAL_SHAPE = (32, 96)  # In pixels. No input has a shorter side.


class TimmBackbone(nn.Module):
    """Turns (B, 3, H, W) RGB from 0 to 1 into feature maps at `strides`. `channels` holds their widths.

    H and W are any multiples of 32. `body` is the part that is pretrained. The input's normalisation is in the state
    dict, so a bundle keeps it whatever timm says later.
    """

    def __init__(self, name: str, strides: Sequence[int]) -> None:
        super().__init__()
        config = pretrained_config(name)
        self.name = name
        self.strides = list(strides)
        self.doam: nn.Module = nn.Identity()
        self.register_buffer("mean", torch.tensor(config.mean).float().reshape(-1, 1, 1))
        self.register_buffer("std", torch.tensor(config.std).float().reshape(-1, 1, 1))
        # The height and the width of the only input that the classifier takes, if it has such a limit.
        self.window: tuple[int, int] | None = config.input_size[1:] if config.fixed_input_size else None
        try:
            self.body = create_feature_extractor(name)
            self._choose_maps()
            self._check_shapes()
        except Exception as error:  # timm's models have no common error for what they do not support.
            raise ThreatscopeError(
                f"{name} cannot be a backbone: {' '.join(str(error).split())[:200] or repr(error)}. Choose another."
            ) from None

    def forward(self, images: Tensor) -> list[Tensor]:
        x = (self.doam(images) - self.mean) / self.std
        if self.input_scale != 1:
            x = functional.interpolate(x, scale_factor=self.input_scale, mode="bilinear")
        maps = self._run_in_windows(x, *self.window) if self.window else self._run_body(x)
        return [resample(feature_map) for resample, feature_map in zip(self.resamplers.values(), maps, strict=True)]

    def load_classifier(self, pretrained: PretrainedWeights) -> None:
        """Take the weights of the whole classifier, as timm publishes them."""
        self.body.load_state_dict(feature_extractor_weights(self.name, pretrained))

    def add_doam(self) -> None:
        """Put DOAM before the classifier, which still computes what it did.

        DOAM's authors give the first convolution a fourth channel for the edges. timm's models start in too many ways
        for that, so a 1x1 convolution mixes the edges into the three colours.
        """
        mix = nn.Conv2d(4, 3, 1, bias=False)
        nn.init.dirac_(mix.weight)
        self.doam = nn.Sequential(DeOcclusionAttention(), mix)

    def fuse_branches(self) -> None:
        """Merge the parallel branches that models such as RepVGG and FastViT have for training only."""
        from timm.utils.model import reparameterize_model

        reparameterize_model(self.body, inplace=True)

    def _choose_maps(self) -> None:
        """Choose the classifier's map for each stride: the nearest, and of those the deepest."""
        reductions = self.body.feature_info.reduction()
        octaves = [round(math.log2(reduction)) for reduction in reductions]
        # Patches of 14 px get a slightly smaller image, so that each stands for 16 px of the input.
        self.input_scale = reductions[-1] / 2 ** octaves[-1]
        self.indices = []
        self.reductions = []
        self.channels = []
        self.resamplers = nn.ModuleDict()
        for stride in self.strides:
            distances = [abs(octave - math.log2(stride)) for octave in octaves]
            index = max(index for index, distance in enumerate(distances) if distance == min(distances))
            resampler, width = _resampler(self.body.feature_info.channels()[index], 2 ** octaves[index], stride)
            self.indices.append(index)
            self.reductions.append(reductions[index])
            self.channels.append(width)
            self.resamplers[f"stride{stride}"] = resampler

    @torch.no_grad()
    def _check_shapes(self) -> None:
        """Raise an error unless the maps have the shapes that a neck relies on."""
        height, width = TRIAL_SHAPE
        maps = self.eval()(torch.zeros(1, 3, height, width))
        self.train()
        for feature_map, channels, stride in zip(maps, self.channels, self.strides, strict=True):
            expected = (channels, height // stride, width // stride)
            if feature_map.shape[1:] != expected:
                raise ValueError(
                    f"for {height} x {width} px, its map at stride {stride} has the shape "
                    f"{tuple(feature_map.shape[1:])} instead of {expected}"
                )

    def _run_body(self, x: Tensor) -> list[Tensor]:
        """Return the chosen maps, each as (B, C, rows, columns)."""
        maps = self.body(x)
        if getattr(self.body, "output_fmt", None) == "NHWC":
            return [maps[index].permute(0, 3, 1, 2) for index in self.indices]
        return [maps[index] for index in self.indices]

    def _run_in_windows(self, x: Tensor, window_height: int, window_width: int) -> list[Tensor]:
        """Cut the input into windows, run the classifier on each, and join their maps.

        The classifier's position embeddings and attention masks then stay as they were learnt, and one exported graph
        serves every shape. Only the neck sees across the windows' edges.
        """
        batch, _, height, width = x.shape
        rows = (height + window_height - 1) // window_height
        columns = (width + window_width - 1) // window_width
        x = functional.pad(x, (0, columns * window_width - width, 0, rows * window_height - height))
        x = x.reshape(batch, 3, rows, window_height, columns, window_width).permute(0, 2, 4, 1, 3, 5)
        windows = x.reshape(-1, 3, window_height, window_width)

        maps = []
        for window_maps, reduction in zip(self._run_body(windows), self.reductions, strict=True):
            channels, map_height, map_width = (int(side) for side in window_maps.shape[1:])
            if (map_height * reduction, map_width * reduction) != self.window:
                raise ValueError(f"a map of {map_height} x {map_width} at stride {reduction} does not cover its input")
            grid = window_maps.reshape(batch, rows, columns, channels, map_height, map_width).permute(0, 3, 1, 4, 2, 5)
            joined = grid.reshape(batch, channels, rows * map_height, columns * map_width)
            maps.append(joined[:, :, : height // reduction, : width // reduction])
        return maps


def _resampler(channels: int, from_stride: int, to_stride: int) -> tuple[nn.Module, int]:
    """Return a layer that takes a map from one stride to another, and the channels of its result."""
    if from_stride == to_stride:
        return nn.Identity(), channels
    if from_stride < to_stride:
        return nn.MaxPool2d(to_stride // from_stride), channels
    factor = from_stride // to_stride
    return nn.ConvTranspose2d(channels, channels // factor, factor, factor), channels // factor
