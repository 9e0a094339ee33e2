import logging

import numpy as np
import openvino
from openvino import opset13 as ops

from threatscope.runtime.backends.quantisation import quantise_to_int8


def one_convolution():
    pixels = ops.parameter([1, 8, 8, 3], np.uint8)
    planes = ops.transpose(ops.convert(pixels, np.float32), [0, 3, 1, 2])
    weights = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32)
    return openvino.Model([ops.convolution(planes, weights, [1, 1], [1, 1], [1, 1], [1, 1])], [pixels])


def test_a_programs_handler_still_gets_warnings_after_quantisation(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("nncf"), "handlers", [caplog.handler])
    image = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    graph = quantise_to_int8(one_convolution(), [image], [])
    assert "FakeQuantize" in {node.get_type_name() for node in graph.get_ordered_ops()}
    logging.getLogger("threatscope").warning("Something to know.")
    assert "Something to know." in caplog.messages
