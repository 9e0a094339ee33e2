from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ultralytics.engine.trainer import BaseTrainer

from threatscope.config.networks import SIZES, Network, network_values
from threatscope.models.build import build_model
from threatscope.training.muon import Muon, orthogonalise
from threatscope.training.optimisers import build_optimisers, freeze_backbone_parts
from threatscope.training.plan import Plan


def plan(optimizer):
    return Plan(image_size=64, training_image_size=64, batch=2, epoch_steps=1, lr=0.01, optimizer=optimizer)


@given(st.integers(0, 999), st.sampled_from([(16, 144), (64, 16)]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_orthogonalising_comes_near_to_the_svd(seed, shape, dtype):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrices.to(dtype)).float() - u @ vh, 2).max() < 0.6


def test_muon_steps_as_torchs_own_does():
    torch.manual_seed(0)
    start, gradients = torch.randn(16, 8, 3, 3), torch.randn(5, 16, 8, 3, 3)
    ours, theirs = start.clone().to(memory_format=torch.channels_last), start.clone().flatten(1)
    both = (
        Muon([ours], 0.1, 0.95, 0.05, torch.float32),
        torch.optim.Muon([theirs], 0.1, 0.05, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.clone(), gradient.flatten(1)
        for optimiser in both:
            optimiser.step()
    moved, expected = (ours - start).flatten(), theirs.flatten() - start.flatten()
    assert torch.cosine_similarity(moved, expected, 0) > 0.95
    assert moved.norm() == pytest.approx(expected.norm(), rel=0.25)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_weights_decay_as_in_ultralytics(name):
    model = build_model(Network(**network_values("gema")), 3)
    stock = BaseTrainer.build_optimizer(SimpleNamespace(), model, name, 0.01, 0.9, 5e-4)

    def decays(optimiser):
        groups = optimiser.param_groups
        return {
            id(weight): group["weight_decay"] for group in groups for weight in group["params"] if weight.requires_grad
        }

    (ours,) = build_optimisers(model, plan(name), torch.float32)
    assert decays(ours) == decays(stock)


@pytest.mark.parametrize(
    "name", ["gema-seg", "lim", "fer", "eod", *(base for base in SIZES if base.startswith("yolo"))]
)
@torch.no_grad()
def test_the_finest_level_alone_predicts_what_the_whole_network_does_with_its_weights(name):
    network = Network(**network_values(name, "n" if name in ("fer", "eod") else None))
    lean, whole, images = build_model(network, 2).eval(), build_model(network, 2).eval(), torch.rand(1, 3, 64, 96)
    whole.load_state_dict(lean.keep_finest_level() | lean.state_dict())
    few, every = lean.candidates(images), whole.candidates(images)
    cells = few.scores.shape[1]
    assert torch.allclose(few.boxes_xyxy, every.boxes_xyxy[:, :cells])
    assert torch.allclose(few.scores, every.scores[:, :cells])
    assert every.scores[:, cells:].max() < 1e-8
    taught = [
        weight
        for optimiser in build_optimisers(lean, plan("Muon"), torch.float32)
        for g in optimiser.param_groups
        for weight in g["params"]
    ]
    assert sorted(map(id, taught)) == sorted(id(weight) for weight in lean.parameters() if weight.requires_grad)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_backbone_steps_at_its_own_rate_and_only_its_wide_kernels_are_frozen(frozen):
    model = build_model(Network(backbone="test_convnext"), 2)
    settings = plan("Muon").model_copy(update={"backbone_lr": 1e-4, "frozen_wide_kernels": frozen})
    freeze_backbone_parts(model, settings)
    optimisers = build_optimisers(model, settings, torch.float32)
    before = {name: weight.clone() for name, weight in model.timm_backbone().body.named_parameters()}
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight) if weight.requires_grad else None
    for optimiser in optimisers:
        optimiser.step()
    for name, weight in model.timm_backbone().body.named_parameters():
        expected = 0 if frozen and name.endswith("conv_dw.weight") else 1e-4  # AdamW's first step is its rate.
        assert (before[name] - weight).mean().item() == pytest.approx(expected, abs=1e-6), name
