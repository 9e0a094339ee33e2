"""Post-training quantisation of an OpenVINO graph to INT8, with NNCF. Only packaging needs this."""

import io
import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import nncf
from nncf.quantization.range_estimator import RangeEstimatorParametersSet

from threatscope.core.arrays import Pixels


def quantise_to_int8(graph: Any, calibration_inputs: Sequence[Pixels], float_scopes: Sequence[str]) -> Any:
    """Return an OpenVINO model quantised to INT8, with the ranges of its activations measured on (H, W, 3) inputs.

    A node stays in floating point if its name contains one of `float_scopes`. So do all nodes after the last
    convolutions, which make the boxes and the scores.
    """
    before_last_convolutions = _convolutions_and_their_ancestors(graph)
    names = [node.get_friendly_name() for node in graph.get_ordered_ops()]
    float_names = [
        name for name in names if name not in before_last_convolutions or any(scope in name for scope in float_scopes)
    ]
    # By default a range is the mean of the images' extremes. That clips the strongest responses, which are the
    # threats, and moves scores seven times as far. Correcting the biases moves them twice as far.
    min_max_ranges = nncf.AdvancedQuantizationParameters(
        activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX, disable_bias_correction=True
    )
    # `nncf.set_log_level` would also silence any handler that the program shares with NNCF's logger.
    logging.getLogger("nncf").setLevel(logging.ERROR)
    with redirect_stdout(io.StringIO()):  # NNCF prints progress bars.
        return nncf.quantize(
            graph,
            nncf.Dataset([rgb[None] for rgb in calibration_inputs]),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration_inputs),
            advanced_parameters=min_max_ranges,
            ignored_scope=nncf.IgnoredScope(names=float_names, validate=False),
        )


def _convolutions_and_their_ancestors(graph: Any) -> set[str]:
    """Return the names of the convolutions, and of all nodes whose output reaches one."""
    names: set[str] = set()
    for node in reversed(graph.get_ordered_ops()):
        if node.get_type_name() == "Convolution" or node.get_friendly_name() in names:
            names.add(node.get_friendly_name())
            names.update(value.get_node().get_friendly_name() for value in node.input_values())
    return names
