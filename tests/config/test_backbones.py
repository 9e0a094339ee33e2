"""What `train.backbone` means, from the settings alone."""

import pytest
from pydantic import ValidationError

from threatscope.config.networks import Network
from threatscope.config.training import Train


def train(**settings):
    return Train(**{"dataset": "xray", "data": "split", "pixels": "original", "network": "gema"} | settings)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("convnext_atto.d2_in1k.safetensors", "convnext_atto.d2_in1k"),
        ("weights/resnet18.pth.tar", "resnet18"),
        ("~/resnet18-f37072fd.pth", "resnet18"),
        ("./resnet18.a1_in1k/", "resnet18.a1_in1k"),
        ("/hub/resnet18.a1_in1k/pytorch_model.bin", "resnet18.a1_in1k"),
        ("mirror/resnet18.a1_in1k/resolve/main/model.safetensors", "resnet18.a1_in1k"),
        ("hub/models--timm--resnet18.a1_in1k/snapshots/491b427b", "resnet18.a1_in1k"),
    ],
)
def test_a_path_names_its_model_and_is_no_download(path, name):
    settings = train(backbone=path)
    assert (settings.architecture.backbone, settings.backbone_path, settings.published_weights) == (name, path, None)


def test_only_the_papers_changes_to_the_backbone_give_way():
    on_timm = {"backbone": "resnet18"}
    assert train(**on_timm).architecture == Network(attention=True, box_loss="inner-ciou", **on_timm)
    assert train(network="fer", **on_timm).architecture == Network(size="m", dropout=0.2, **on_timm)
    assert train(network="eod", **on_timm).architecture == Network(size="m", head_convs=3, **on_timm)
    assert train(switches={"gelan": "neck"}, **on_timm).architecture.gelan == "neck"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"switches": {"gelan": "backbone"}}, "gelan: backbone edits the network's own"),
        ({"switches": {"fer_stem": True}}, "fer_stem: True edits"),
        ({"switches": {"bottleneck_share": 0.6}}, "bottleneck_share: 0.6 edits"),
        *(({"network": name}, f"only, not {name}") for name in ("ssd", "qaga", "rtdetr", "yolov3-tiny")),
        ({"network": "yolov9e"}, "yolov9e has two"),
        ({"network": "parts.mine:Network"}, "backbone is for the built-in networks"),
        *(({"weights": name}, f"weights: {name} is for the network's own") for name in ("coco", "imagenet", "yolov8n")),
        ({"backbone": "hf-hub:timm/resnet18"}, "is an address"),
        ({"backbone": "res net"}, "neither a name"),
        ({"backbone": "model.safetensors"}, "not named after a model"),
        ({"backbone": None, "backbone_lr": 0.001}, "backbone, which is not set"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        train(**{"backbone": "resnet18"} | settings)


@pytest.mark.parametrize("name", ["hf-hub:timm/resnet18", "local-dir:resnet18", "timm/resnet18"])
def test_a_manifest_can_name_nothing_that_timm_would_fetch(name):
    with pytest.raises(ValidationError, match="pattern"):
        Network(backbone=name)
