"""timm's models as backbones, compared with timm's own classifiers."""

from pathlib import Path

import orjson
import pytest
import timm
import torch

from threatscope.config.networks import Network, network_values
from threatscope.core.errors import ThreatscopeError
from threatscope.models.backbone_check import check_backbone_exports
from threatscope.models.build import build_model, build_pretrained_model
from threatscope.models.layers.timm_backbone import TimmBackbone
from threatscope.models.pretrained import PretrainedWeights, read_pretrained

CLASSES = ["a", "b"]


def start_from(tensors, network, parent=None):
    pretrained = PretrainedWeights(Path("weights"), tensors, CLASSES if parent else [], parent)
    model, share = build_pretrained_model(network, CLASSES, pretrained)
    return model.eval().requires_grad_(False), share


def maps_of(classifier, images):
    mean, std = (torch.tensor(classifier.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    return classifier.eval().forward_intermediates((images - mean) / std, intermediates_only=True)


@pytest.mark.parametrize(
    "network",
    [
        Network(backbone="test_resnet", activation="relu"),
        Network(backbone="test_efficientnet", base="yolo11", doam=True),
        Network(backbone="test_mambaout", base="yolov9", size="t"),  # Its maps have their channels last.
        Network(backbone="test_convnext", base="fcos", doam=True),
    ],
    ids=lambda network: network.backbone,
)
def test_the_backbone_computes_what_the_classifier_did(network):
    classifier = timm.create_model(network.backbone)
    model, _ = start_from(classifier.state_dict(), network)
    rgb = torch.randint(256, (1, 3, 64, 96))
    maps = []
    model.timm_backbone().register_forward_hook(lambda _, __, output: maps.extend(output))
    model.candidates(model.normalise(rgb))
    torch.testing.assert_close(maps, maps_of(classifier, rgb / 255)[-3:], atol=1e-4, rtol=1e-4)


def test_a_classifier_of_one_input_size_sees_windows_and_gets_a_pyramid():
    classifier = timm.create_model("test_vit")  # It takes 160 px, and has one stride, of 16.
    model, _ = start_from(classifier.state_dict(), Network(backbone="test_vit", p2=True))
    images = torch.rand(2, 3, 192, 320)
    maps = model.timm_backbone()(images)
    assert [feature_map.shape[2:] for feature_map in maps] == [(48, 80), (24, 40), (12, 20), (6, 10)]
    wanted = maps_of(classifier, images[1:, :, :160, 160:])[-1]
    torch.testing.assert_close(maps[2][1:, :, :10, 10:], wanted, atol=1e-4, rtol=1e-4)
    untrained = set(model.timm_backbone().resamplers.parameters())
    assert untrained
    assert untrained.isdisjoint(model.backbone_parameters())


def test_a_checkpoint_of_timms_trainer_gives_its_averaged_weights(tmp_path):
    plain, averaged = (timm.create_model("test_resnet", num_classes=7) for _ in range(2))
    wrapped = {f"module.{name}": tensor for name, tensor in averaged.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": plain.state_dict(), "state_dict_ema": wrapped}, tmp_path / "last.pth.tar")
    model, _ = start_from(read_pretrained(tmp_path / "last.pth.tar").tensors, Network(backbone="test_resnet"))
    assert torch.equal(model.timm_backbone().body.conv1[0].weight, averaged.conv1[0].weight)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"layer3.0.conv1.weight": None}, "it lacks layer3.0.conv1.weight"),
        ({"bn1.running_var": None}, "it lacks bn1.running_var"),
        ({"layer3.0.conv1.weight": torch.zeros(1, 1, 1, 1)}, "size mismatch for layer3.0.conv1.weight"),
        ({"layer1.1.conv1.weight": torch.zeros(32, 32, 3, 3)}, "it is deeper"),
        (None, "it lacks"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(changes, problem):
    tensors = timm.create_model("test_resnet").state_dict() | changes if changes else {}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(ThreatscopeError, match=f"weights does not fit the backbone test_resnet: .*{problem}"):
        start_from(tensors, Network(backbone="test_resnet"))


@pytest.mark.parametrize(
    ("base", "switches"), [("yolov8", {}), ("yolov8", {"lim": "before", "doam": True}), ("fcos", {"doam": True})]
)
def test_a_parent_on_the_same_backbone_is_continued_whole(base, switches):
    network = Network(base=base, backbone="test_resnet")
    parent = build_model(network, 2).eval().requires_grad_(False)
    parent.timm_backbone().mean += 0.1  # As if timm had changed its mind since.
    child, share = start_from(parent.state_dict(), network.model_copy(update=switches), network)
    assert share == pytest.approx(1)
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(*(model.candidates_and_features(images)[1] for model in (child, parent)))


@pytest.mark.parametrize(
    ("network", "parent", "message"),
    [
        (Network(backbone="resnet18"), Network(), "or remove backbone"),
        (Network(), Network(backbone="resnet18.a1_in1k"), "or set backbone: resnet18.a1_in1k"),
        (Network(backbone="resnet34"), Network(backbone="resnet18"), "its backbone is resnet18"),
        (Network(base="fcos", backbone="resnet18"), Network(backbone="resnet18"), "it is a yolov8n"),
    ],
)
def test_a_parent_on_another_backbone_is_refused(network, parent, message):
    with pytest.raises(ThreatscopeError, match=message):
        start_from({}, network, parent)


@pytest.mark.parametrize(
    ("name", "message"),
    [("convnxt_ato", "Did you mean convnext_atto"), ("resnet18.mine", "Use resnet18.a1_in1k")],
)
def test_an_unknown_name_gets_near_ones(name, message):
    with pytest.raises(ThreatscopeError, match=message):
        TimmBackbone(name, [8])


def test_only_the_neck_and_the_head_are_after_the_backbone():
    model = build_model(Network(**network_values("lim", "n", "test_resnet")), 2)
    after = [int(scope.strip("/").removeprefix("model.")) for scope in model.scopes_after_backbone()]
    assert type(model.model[after[0]]).__name__ == "LateralInhibition"


def test_the_command_counts_a_backbones_operations(cli):
    def gflops(side):
        done = cli("model", "gema", "--classes", 2, "--set", "backbone=test_vit", "--image-size", side, "--json")
        return orjson.loads(done.out)["gflops"]

    assert gflops(320) == pytest.approx(4 * gflops(160), rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "vit_small_patch14_dinov2", "tf_efficientnet_b0"])
def test_other_kinds_of_classifier_export_for_any_shape(name):
    check_backbone_exports(name)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "reason"), [("mobilevit_xxs", "does not export"), ("crossvit_tiny_240", "does not cover its input")]
)
def test_a_classifier_that_cannot_be_served_is_refused(name, reason):
    with pytest.raises(ThreatscopeError, match=f"{name} cannot be a backbone: .*{reason}"):
        check_backbone_exports(name)
