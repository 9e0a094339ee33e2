"""DOAM against a reference that is written from its formulas, with SciPy and loops."""

import numpy as np
import pytest
import torch
from scipy import ndimage, special

from threatscope.core.letterbox import letterbox_pad
from threatscope.models.layers.doam import DeOcclusionAttention
from threatscope.models.torchvision.backbones import IMAGENET_MEAN_AND_STD


def convolve(layer, x):
    outputs = []
    for kernels, bias in zip(layer.weight.detach().numpy(), layer.bias.tolist(), strict=True):
        terms = [ndimage.correlate(plane, kernel, mode="constant") for plane, kernel in zip(x, kernels, strict=True)]
        outputs.append(sum(terms) + bias)
    return np.array(outputs)


def naive_doam(module, image):
    channel = image[0]
    edges = np.hypot(ndimage.sobel(channel, 0, mode="nearest"), ndimage.sobel(channel, 1, mode="nearest"))
    edges = (edges / edges.max() * np.ptp(channel))[None]
    joined = np.concatenate([image, edges])
    material = joined
    for layer in module.material_branch:
        material = convolve(layer, material)
    for layer in module.edge_branch:
        edges = convolve(layer, edges)

    regions = []
    for side, layer in zip((5, 10, 15), module.regions, strict=True):
        means = np.empty_like(material)
        for top in range(0, image.shape[1], side):
            for left in range(0, image.shape[2], side):
                block = np.s_[:, top : top + side, left : left + side]
                means[block] = material[block].mean((1, 2), keepdims=True)
        regions.append(convolve(layer, np.concatenate([material, means])))
    regions = np.concatenate(regions)
    gated = convolve(module.values, regions) * special.expit(convolve(module.gate, regions))
    norm = module.norm
    mean, variance, scale, shift = (
        tensor.detach().numpy()[:, None, None]
        for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    )
    gated = (gated - mean) / np.sqrt(variance + norm.eps) * scale + shift
    attention = special.expit(convolve(module.attention, np.concatenate([gated, edges])))
    strength = module.strength.item()
    return strength * attention * joined + (1 - strength) * joined


@torch.no_grad()
def test_each_image_of_a_batch_matches_the_formulas():
    torch.manual_seed(0)
    module = DeOcclusionAttention().double().eval()
    for parameter in module.parameters():
        parameter.normal_(0, 0.15)
    module.norm.weight.uniform_(1, 2)
    module.norm.running_mean.normal_()
    module.norm.running_var.uniform_(0.5, 2)
    module.strength.fill_(0.7)
    # No block divides these sides, and the second image has a tenth of the first one's contrast.
    images = torch.rand(2, 3, 32, 23).double() * torch.tensor([1, 0.1])[:, None, None, None]
    for image, output in zip(images.numpy(), module(images).numpy(), strict=True):
        np.testing.assert_allclose(output, naive_doam(module, image), atol=1e-5)


def test_the_branches_have_the_papers_widths():
    module = DeOcclusionAttention()
    assert [layer.out_channels for layer in module.edge_branch] == [8, 16, 16, 8, 1]
    assert [layer.out_channels for layer in module.material_branch] == [8, 16, 32, 16, 8]


@torch.no_grad()
def edges_of(rgb, mean_and_std=IMAGENET_MEAN_AND_STD):
    mean, std = torch.tensor(mean_and_std)
    images = ((torch.from_numpy(rgb) / 255 - mean) / std).permute(2, 0, 1)[None]
    output = DeOcclusionAttention(mean_and_std).eval()(images)
    assert torch.equal(output[:, :3], images), "an untrained module passes the image on"
    return output[0, 3].numpy()


@pytest.mark.parametrize("mean_and_std", [IMAGENET_MEAN_AND_STD, ((0, 0, 0), (1, 1, 1))])
def test_neither_padding_nor_a_blank_margin_changes_the_edges(mean_and_std):
    rgb = np.full((40, 50, 3), 255, np.uint8)
    rgb[10:30, 10:30] = np.random.default_rng(0).integers(200, 256, (20, 20, 3))  # Fainter than the padding's seam.
    edges = edges_of(rgb, mean_and_std)
    assert edges.max() == pytest.approx(np.ptp(rgb[..., 0]) / 255 / mean_and_std[1][0], rel=1e-4)

    padded = edges_of(letterbox_pad(rgb, (64, 64)), mean_and_std)
    np.testing.assert_allclose(padded, np.pad(edges, ((0, 24), (0, 14))), atol=1e-5)
    np.testing.assert_allclose(edges_of(rgb[5:35, 5:35], mean_and_std), edges[5:35, 5:35], atol=1e-5)


@pytest.mark.parametrize("level", [0, 114, 255])
def test_a_flat_tile_has_no_edges(level):
    assert np.abs(edges_of(np.full((16, 16, 3), level, np.uint8))).max() == 0
