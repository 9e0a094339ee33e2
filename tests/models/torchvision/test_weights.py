"""Pretrained weights for the detectors on torchvision."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torchvision.models import resnet18, swin_t, vgg

from threatscope.config.networks import Network
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.models.build import build_model, build_pretrained_model
from threatscope.models.pretrained import PretrainedWeights, read_pretrained
from threatscope.training.downloads import download_weights


def start_from(tensors, network, classes=("a", "b"), pretrained_classes=()):
    pretrained = PretrainedWeights(Path("weights"), tensors, list(pretrained_classes))
    model, share = build_pretrained_model(network, list(classes), pretrained)
    return model.eval().requires_grad_(False), share


@pytest.fixture(scope="module")
def resnet():
    return resnet18().eval().requires_grad_(False)


def test_imagenet_is_fetched_by_name_and_survives_doam(resnet, tmp_path, monkeypatch):
    published = tmp_path / "hub/resnet18.tv_in1k/resolve/main/model.safetensors"
    published.parent.mkdir(parents=True)
    safetensors.torch.save_file(resnet.state_dict(), published)
    monkeypatch.setenv("THREATSCOPE_WEIGHTS_URL", (tmp_path / "hub").as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = {"dataset": "xray", "data": "split", "pixels": "original"}
    settings = Train(**data, network="fcos", size="n", switches={"doam": True}, weights="imagenet")

    path = download_weights(settings.published_weights, settings.architecture)
    model, share = start_from(read_pretrained(path).tensors, settings.architecture)
    images = torch.randn(1, 3, 64, 64)
    wanted = torch.nn.Sequential(*list(resnet.children())[:-2])(images)
    torch.testing.assert_close(model.backbone.body(model.backbone.doam(images))[-1], wanted, atol=1e-4, rtol=1e-4)
    assert share == pytest.approx(1 - 513_000 / 11_689_512), "all but the classifying layer"


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"layer3.0.conv1.weight": torch.zeros(256, 128, 1, 1)}, "lacks layer3.0.conv1.weight"),
        ({"layer1.2.conv1.weight": torch.zeros(64, 64, 3, 3)}, "also has layer1.2.conv1.weight"),
    ],
)
def test_another_backbone_is_refused(resnet, changes, problem):
    with pytest.raises(ThreatscopeError, match=f"{problem}.*Use weights of resnet18"):
        start_from(resnet.state_dict() | changes, Network(base="fcos"))


def test_a_bundles_rows_follow_their_classes_names():
    network = Network(base="faster-rcnn")
    parent = build_model(network, 2)
    model, _ = start_from(parent.state_dict(), network, ["new", "Knife", "gun"], ["gun", "knife"])
    old, new = parent.roi_heads.box_predictor, model.roi_heads.box_predictor
    assert torch.equal(new.cls_score.weight[[0, 2, 3]], old.cls_score.weight[[0, 2, 1]])
    assert torch.equal(new.bbox_pred.weight[12:16], old.bbox_pred.weight[4:8])
    # The RPN has a row for each class of each of three anchors.
    assert torch.equal(model.rpn.head.cls_logits.weight[[2, 5, 8]], parent.rpn.head.cls_logits.weight[[0, 2, 4]])


@pytest.mark.long
def test_a_vgg_classifier_fills_all_thirteen_convolutions():
    features = vgg.make_layers(vgg.cfgs["D"])
    tensors = {f"features.{name}": tensor for name, tensor in features.state_dict().items()}
    body = start_from(tensors, Network(base="ssd", size="m"))[0].backbone.body
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(body.extra[0][:-1](body.features(images)), features[:-1](images))


@pytest.mark.long
@pytest.mark.parametrize("naming", ["torchvision", "timm", "authors"])
def test_swin_loads_in_each_naming(naming):
    features = swin_t().features
    tensors = features.state_dict(prefix="features.")
    if naming != "torchvision":
        prefixes = {"features.0.0.": "patch_embed.proj.", "features.0.2.": "patch_embed.norm."}
        prefixes |= {"mlp.0": "mlp.fc1", "mlp.3": "mlp.fc2"}
        for stage in range(4):
            prefixes[f"features.{2 * stage + 1}."] = f"layers.{stage}.blocks."
        for stage in range(3):
            prefixes[f"features.{2 * stage + 2}."] = f"layers.{stage + (naming == 'timm')}.downsample."
        for old, new in prefixes.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    body = start_from(tensors, Network(base="qaga", size="m"))[0].backbone.body
    torch.testing.assert_close(body.features.state_dict(), features.state_dict())
