"""From weights to a bundle: the order of variants, and the finished bundle."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json
from threatscope.evaluation import validation_subset
from threatscope.packaging.accuracy_check import compare_variants, score_variant
from threatscope.packaging.finishing import finish_bundle
from threatscope.packaging.package import targets_to_try
from threatscope.packaging.variant_candidates import VariantCandidates

from projects import command


def test_the_default_is_a_graph_that_kept_up_and_it_runs_without_torch(trained, bundle, bags):
    reference, *_, served = read_json(bundle.folder / "variants.json")
    assert (reference["variant"], bundle.manifest.variant.target) == ("torch", ("openvino", "cpu", "fp32"))
    assert min(served[key] - reference[key] for key in ("val_map50", "val_pd", "val_pd_review")) >= -0.005
    said = command(trained.root, "threatscope", "scan", bundle.folder, bags[0], PYTHONPROFILEIMPORTTIME="1").said
    loaded = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "openvino" in loaded
    assert not loaded & {"torch", "ultralytics", "mlflow", "dvc", "scipy"}


@pytest.mark.parametrize(
    ("runtime", "is_quick_run", "names"),
    [
        ("auto", False, ["int8", "int8-backbone", "openvino"]),
        ("auto", True, ["openvino"]),
        ("int8", True, ["int8", "int8-backbone", "openvino"]),
        ("torch", False, []),
    ],
)
def test_a_runtime_stands_for_a_fixed_order_of_targets(runtime, is_quick_run, names):
    assert [str(target) for target in targets_to_try(runtime, is_quick_run)] == names


def test_cuda_is_refused_without_a_gpu_and_is_the_default_with_one(monkeypatch):
    with pytest.raises(ThreatscopeError, match="is cuda, but this machine has no GPU"):
        targets_to_try("cuda", False)
    monkeypatch.setattr("threatscope.models.torch_backend.has_cuda", lambda: True)
    assert targets_to_try("auto", False) == [("torch", "cuda", "fp16")]


def test_variants_are_compared_on_a_subset_and_thresholds_come_from_all_images(bundle, dataset, images, monkeypatch):
    monkeypatch.setattr(validation_subset, "IMAGES", 10)
    monkeypatch.setattr(validation_subset, "OF_EACH_CLASS", 1)
    reference = compare_variants(VariantCandidates(bundle, dataset, images), [], dataset, images).reference
    assert reference.image_count < len(dataset.in_split("val").images) / 2
    on_all_images = read_json(bundle.folder / "variants.json")[0]
    finished, map50 = finish_bundle(reference, dataset, images)
    assert map50 == pytest.approx(on_all_images["val_map50"], abs=1e-3)
    assert finished.manifest.alarm != reference.detector.manifest.alarm


def test_a_validation_image_that_the_window_refuses_does_not_stop_packaging(bundle, dataset, images):
    validation = dataset.in_split("val")
    clipped = validation.images["sha256"][1]
    deep = cv2.imencode(".png", images.pixels(clipped).astype(np.uint16) * 257)[1].tobytes()
    shards = SimpleNamespace(read_bytes=lambda sha256: deep if sha256 == clipped else images.read_bytes(sha256))
    preprocessing = bundle.manifest.preprocessing.model_copy(update={"window": [0, 4095]})
    candidates = VariantCandidates(bundle.with_changes({}, preprocessing=preprocessing), dataset, shards)
    finished, _ = finish_bundle(score_variant(candidates.reference(), validation, shards), dataset, shards)
    assert len(json.loads(finished.files["drift.json"])["score"]["all"]) == len(validation.images) - 1
