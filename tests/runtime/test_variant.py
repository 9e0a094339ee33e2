"""A variant's stored forms, and the choice of its backend."""

import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.runtime.backends.known import backend_named
from threatscope.runtime.variant import Variant


@pytest.mark.parametrize(
    ("engine", "target"),
    [
        ("torch", ("torch", "any", "fp32")),
        ("cuda", ("torch", "cuda", "fp16")),
        ("onnx", ("onnx", "cpu", "fp32")),
        ("openvino", ("openvino", "cpu", "fp32")),
        ("int8", ("openvino", "cpu", "int8")),
        ("int8-backbone", ("openvino", "cpu", "int8-backbone")),
    ],
)
def test_a_stored_engine_is_read_as_a_backend_a_device_and_a_precision(engine, target):
    variant = Variant.parse({"engine": engine, "crop_margin": 8, "reduced_jpeg": True, "silent_strides": [32]}, "test")
    assert variant.target == target
    assert str(variant) == f"{engine}, without strides 32, cropped to content and 8 px, JPEG decoded small"
    assert Variant.parse(variant.model_dump(), "test") == variant


@pytest.mark.parametrize("engine", ["tensorrt", ["int8"], None])
def test_an_unknown_engine_is_refused(engine):
    with pytest.raises(ThreatscopeError, match="is not one of torch, cuda"):
        Variant.parse({"engine": engine}, "bundle.json")


def test_an_unknown_backend_names_the_known_ones():
    with pytest.raises(ThreatscopeError, match="needs the backend tensorrt, but this version has only onnx, openvino"):
        backend_named("tensorrt")
