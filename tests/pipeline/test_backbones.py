"""`train.backbone` in a project: where its weights come from, and what the record says of them."""

import hashlib

import pytest
import safetensors.torch
import timm
import torch

from threatscope.config.tracking import Tracking
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.models.inference import load_model
from threatscope.pipeline.pretrained_links import link_pretrained_weights
from threatscope.pipeline.stages.train import job_for
from threatscope.release.audit import write_audit
from threatscope.release.audit_page import audit_page
from threatscope.release.registry.names import Reference
from threatscope.release.registry.store import Store
from threatscope.training.run import train
from threatscope.training.trainer import initial_model

from projects import DATA_STAGES, editing, put_in_service, record_of, run_stages, small_project

NAME = "test_resnet.r160_in1k"
HUB_FOLDER = f"hub/{NAME}/resolve/main"


@pytest.fixture(scope="module")
def classifier():
    return timm.create_model(NAME).state_dict()


@pytest.fixture(scope="module")
def project(tmp_path_factory, classifier):
    project = small_project(tmp_path_factory.mktemp("backbones"))
    run_stages(project, "xray", *DATA_STAGES)
    (project.root / HUB_FOLDER).mkdir(parents=True)
    safetensors.torch.save_file(classifier, project.root / HUB_FOLDER / "model.safetensors")
    for name in ("test_resnet.pth", "mine.bin"):
        torch.save(classifier, project.root / name)
    return project


@pytest.fixture(autouse=True)
def mirror(project, tmp_path, monkeypatch):
    monkeypatch.setenv("THREATSCOPE_WEIGHTS_URL", (project.root / "hub").as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def job_of(project, name="gema", **changes):
    settings = Train(dataset="xray", data="split", pixels="original", network="gema", **changes)
    link_pretrained_weights(project, {name: settings})
    return job_for(Store(project, Tracking()), name, settings)


@pytest.mark.parametrize(
    ("changes", "linked"),
    [
        ({"backbone": "test_resnet"}, None),
        ({"backbone": "test_resnet", "weights": "new@champion"}, None),
        ({"backbone": "test_resnet", "weights": "mine.bin"}, "mine.bin"),
        ({"backbone": HUB_FOLDER}, f"{HUB_FOLDER}/model.safetensors"),
        ({"backbone": "test_resnet.pth", "weights": "new@champion"}, "test_resnet.pth"),
    ],
    ids=str,
)
def test_a_new_head_starts_on_the_classifier_however_that_is_named(project, classifier, changes, linked):
    job = job_of(project, "new", **changes)
    assert job.settings.starts_from_backbone_only
    assert job.settings.architecture.backbone == NAME
    assert torch.equal(initial_model(job)[0].timm_backbone().body.conv1[0].weight, classifier["conv1.0.weight"])

    link = project.local / "weights" / "new"
    assert (link.readlink() if link.is_symlink() else None) == (linked and project.root / linked)
    file = project.root / (linked or f"{HUB_FOLDER}/model.safetensors")
    assert job.pretrained_source.sha256 == hashlib.sha256(file.read_bytes()).hexdigest()
    assert job.pretrained_source.licence.startswith("unknown" if linked else "apache-2.0")


def test_tuned_trains_the_finest_level_and_keeps_a_backbone_whose_rate_is_0(project, classifier, tmp_path):
    job = job_of(project, backbone="test_resnet", backbone_lr=0, recipe="tuned", steps=2, batch=2, image_size=64)
    assert job.plan.finest_level_only
    model = load_model(job.save_bundle(tmp_path / "bundle", train(job).weights))
    torch.testing.assert_close(model.timm_backbone().body.conv1[0].weight.cpu(), classifier["conv1.0.weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backbone": "timm/test_resnet"}, "where there are no weights.*name alone, such as test_resnet"),
        ({"backbone": "test_resnet.pth", "weights": "mine.bin"}, "both name a file"),
        ({"backbone": "mine.bin"}, "no model mine.*backbone: NAME and weights: FILE"),
    ],
)
def test_a_wrong_path_is_refused(project, changes, message):
    with pytest.raises(ThreatscopeError, match=message):
        job_of(project, **changes)


@pytest.mark.long
def test_the_card_the_tags_and_the_audit_name_the_weights_and_a_child_keeps_them(project, tmp_path, monkeypatch):
    with editing(project) as params:
        params["models"]["gema"]["train"] |= {"backbone": "test_resnet", "weights": "gema@champion"}
    run_stages(project, "gema", "train")
    monkeypatch.setenv("THREATSCOPE_WEIGHTS_URL", (tmp_path / "nowhere").as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    run_stages(project, "gema", "package", "evaluate", "register")
    put_in_service(project, 1)

    sha256 = hashlib.sha256((project.root / HUB_FOLDER / "model.safetensors").read_bytes()).hexdigest()
    record = record_of(project)
    version = record.versions.resolve(Reference("gema", number=1), record.entries())
    assert (version.tags["pretrained_weights"], version.tags["pretrained_sha256"]) == (f"timm/{NAME}", sha256)
    write_audit(tmp_path / "audit", "gema/1", record.versions.files(version), record.entries())
    card = (record.versions.files(version) / "provenance" / "card.md").read_text()
    for text in (card, next((tmp_path / "audit").glob("*.html")).read_text()):
        for fact in ("timm/test", sha256, "apache-2.0", "ImageNet"):
            assert fact in text
        assert "The weights gema@champion" not in text
    assert sha256 in audit_page("gema/1", record.versions.files(version), [], "today"), "also before it is judged"

    child = job_of(project, backbone="test_resnet", weights="gema@champion")
    assert not child.settings.starts_from_backbone_only
    assert initial_model(child)[1] == 1
    assert child.pretrained_source.tags.items() <= version.tags.items()
