"""How a comparison shows accuracy against speed, on simulated models."""

import numpy as np
import pytest

from benchmarks.simulated import SimulatedTestSet
from threatscope import ModelComparison
from threatscope.evaluation.comparison import Comparison

ODD = r"<b>$\swift$"


@pytest.fixture(scope="module")
def comparison():
    """The first model catches all 40 threats, and the second 30."""
    test = SimulatedTestSet(np.resize(["gun"], 40))
    first, second = (test.evaluate(np.where(np.arange(40) < missed, 0.0, 0.9)) for missed in (0, 10))
    throughput = {
        "first": {"images_per_second": 40.0, "variant": "openvino", "hardware": "2 cores of Xeon"},
        "second": {"images_per_second": 1200.0, "variant": "int8", "hardware": "2 cores of Xeon"},
    }
    figures = Comparison.from_results(first, second, 200).as_json()
    return ModelComparison(figures | {"first": "gema", "second": ODD, "dataset": "xray", "throughput": throughput})


def test_each_model_is_plotted_at_its_own_speed_and_accuracy(comparison):
    map_axes, pd_axes = comparison.plot().axes
    assert [line.get_xydata().tolist() for line in pd_axes.lines] == [[[40, 1]], [[1200, 0.75]]]
    overall = comparison.differences.filter(metric="map50", scope="overall").row(0, named=True)
    assert [line.get_ydata()[0] for line in map_axes.lines] == [overall["first"], overall["second"]]
    assert pd_axes.get_title().startswith("Change -0.250")
    assert [text.get_text() for text in pd_axes.get_legend().get_texts()] == ["gema (openvino)", f"{ODD} (int8)"]


def test_the_text_gives_each_speed_with_its_variant_and_cores(comparison):
    lines = [" ".join(line.split()) for line in str(comparison).splitlines()]
    assert "gema 40 openvino 2 cores of Xeon" in lines
    assert f"{ODD} 1,200 int8 2 cores of Xeon" in lines


def test_a_notebook_shows_the_plot_and_a_name_stays_text(comparison):
    page = comparison._repr_html_()
    assert "data:image/png;base64," in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


def test_a_plot_of_an_unknown_format_is_refused_before_any_work(cli):
    refused = cli("compare", "gema", "swift", "--plot", "speed.html")
    assert (refused.status, "ends in .png, .svg or .pdf" in refused.err) == (2, True)
