"""The protocol carries a network that is unlike ours, and nothing outside `models/` asks which network it has."""

import ast
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import threatscope
from threatscope.config.networks import NETWORKS, PAPER_OF_NETWORK, Switches
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.core.model_interface import ModelInterface
from threatscope.datasets.storage import Shards, ShardWriter
from threatscope.models.batch import Loss
from threatscope.models.build import build_pretrained_model
from threatscope.models.candidates import CandidateBatch, best_classes
from threatscope.models.inference import find_candidates, load_model
from threatscope.models.pretrained import read_pretrained
from threatscope.models.protocol import Model, Traits
from threatscope.runtime.bundle import WEIGHTS, Bundle
from threatscope.runtime.detector import Detector
from threatscope.training.job import Job
from threatscope.training.run import train

from builders import encoded, in_memory, picture

SIDE = 60
CELL = 12


class GridModel(Model):
    """A box of fixed size in each cell. Its input has one size, which is no multiple of 32, and is standardised."""

    def __init__(self, network, class_count):
        super().__init__()
        self.logits = nn.Conv2d(3, class_count, CELL, CELL)
        self.gain = nn.Parameter(torch.tensor(1.0))

    @classmethod
    def describe(cls, network):
        interface = ModelInterface(stride=CELL, square_input=True, needs_nms=False)
        return Traits(interface, pixel_mean_and_std=([0.5, 0.4, 0.3], [0.2, 0.2, 0.1]), fixed_image_size=SIDE)

    def forward(self, images):
        return self.gain * self.logits(images)

    def loss(self, batch, forward):
        logits = forward(batch.images)
        columns, rows = (batch.targets.boxes_cxcywh[:, :2] * SIDE / CELL).long().T
        wanted = torch.zeros_like(logits)
        wanted[batch.targets.image_indices, batch.targets.class_ids, rows, columns] = 1
        total = functional.binary_cross_entropy_with_logits(logits, wanted)
        return Loss(total, {"cls_loss": total.detach()})

    def candidates(self, images):
        scores, classes = best_classes(self(images).flatten(2).transpose(1, 2).sigmoid(), self.class_groups)
        starts = torch.arange(0.0, SIDE, CELL)
        corners = torch.cartesian_prod(starts, starts).flip(1).repeat(len(self.class_groups), 1)
        return CandidateBatch(torch.cat([corners, corners + CELL], 1).expand(len(images), -1, -1), scores, classes)


@pytest.fixture
def make_job(tmp_path, monkeypatch):
    monkeypatch.setattr("threatscope.models.build._model_class", lambda _: GridModel)
    splits = ["train"] * 4 + ["val"]
    rows = [{"name": str(n), "width": 120, "height": 80, "split": split, "uses": 1} for n, split in enumerate(splits)]
    dataset = in_memory(rows, [(row["name"], "gun", 24, 24, 48, 48) for row in rows], ("gun", "rifle"))
    writer = ShardWriter(tmp_path / "shards")
    for seed, sha256 in enumerate(dataset.images["sha256"]):
        writer.add(sha256, encoded(picture(seed).resize((120, 80))))
    writer.finish(None)

    def make(**changes):
        settings = Train(dataset="d", data="split", pixels="original", network="yolov8", steps=16, **changes)
        return Job(settings, dataset, Shards(tmp_path / "shards"), tmp_path)

    return make


@pytest.mark.parametrize("settings", [{"recipe": "quick"}, {"recipe": "paper"}, {"kind": "xray"}], ids=str)
def test_a_model_of_another_kind_is_trained_served_and_exported(make_job, tmp_path, settings):
    job = make_job(**settings)
    weights = train(job).weights
    assert weights["gain"] != 1, "a parameter without dimensions is trained too"
    job.save_bundle(tmp_path / "bundle", weights)
    bundle = Bundle.load(tmp_path / "bundle")
    assert bundle.manifest.interface == ModelInterface(stride=CELL, square_input=True, needs_nms=False)

    detector = Detector(bundle)
    (tile,) = detector.split_into_tiles(detector.prepare(np.array(picture(0).resize((120, 80)))))
    rgb = tile.network_input()
    assert rgb.shape == (SIDE, SIDE, 3)
    model = load_model(bundle)
    standardised = torch.tensor((rgb / 255 - [0.5, 0.4, 0.3]) / [0.2, 0.2, 0.1]).float().permute(2, 0, 1)
    expected = model(standardised).sigmoid().amax(0).flatten()
    np.testing.assert_allclose(find_candidates(model, [rgb])[0].scores, expected, atol=1e-5)
    _, exported_scores, _ = onnxruntime.InferenceSession(model.export(SIDE).onnx).run(None, {"rgb": rgb[None]})
    np.testing.assert_allclose(exported_scores, expected, atol=1e-5)

    manifest = bundle.manifest
    child, share = build_pretrained_model(manifest.network, manifest.classes, read_pretrained(bundle.folder / WEIGHTS))
    torch.testing.assert_close(dict(child.state_dict()), weights)
    assert share == 1


def test_a_size_that_the_network_cannot_take_is_refused(make_job):
    with pytest.raises(ThreatscopeError, match="takes 60 px only"):
        train(make_job(image_size=64))


SOURCE = Path(threatscope.__file__).parent
# The papers' tables are lists of networks to compare, and the best starts are settings to write.
MAY_NAME_NETWORKS = ("models/", "config/networks.py", "pipeline/studies/tables.py", "pipeline/project/best_start.py")
# A paper and a dataset may share a name with a network, so those names tell nothing.
NETWORK_NAME = re.compile(f"({'|'.join(NETWORKS.keys() - PAPER_OF_NETWORK.values())})-?[a-z]?")
FAMILY_MODULE = re.compile(r"(threatscope\.models\.)?(ultralytics|torchvision|layers)\b")
INSIDES = {"stock_name", "end2end", "yaml", *Switches.model_fields}


def questions_about_networks(code):
    """Yield the line of each import of a family, each network's name, and each look at a network's insides."""
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.ImportFrom(module=str(name)) | ast.alias(name=name) if FAMILY_MODULE.match(name):
                yield node.lineno
            case ast.Constant(value=str(text)) if NETWORK_NAME.fullmatch(text):
                yield node.lineno
            case ast.Attribute(value=owner, attr=name) if name in INSIDES:
                if re.search("(network|architecture|switches|model)$", ast.unparse(owner)):
                    yield node.lineno
            case ast.Subscript(value=ast.Attribute(attr="model")):
                yield node.lineno


@pytest.mark.parametrize(
    "code",
    [
        "import ultralytics.utils",
        "from threatscope.models.ultralytics.yolo import YoloModel",
        "name == 'rtdetr'",
        "manifest.network.segment",
        "settings.architecture.base",
        "model.model[-1]",
    ],
)
def test_a_question_about_the_network_is_noticed(code):
    assert list(questions_about_networks(code)) == [1]


def test_nothing_outside_models_asks_which_network_it_has():
    paths = [path for path in SOURCE.rglob("*.py") if not str(path.relative_to(SOURCE)).startswith(MAY_NAME_NETWORKS)]
    assert len(paths) > 100
    assert [f"{path}:{line}" for path in paths for line in questions_about_networks(path.read_text())] == []
