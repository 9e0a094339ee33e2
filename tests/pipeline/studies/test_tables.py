"""Every row of the papers' tables gives settings that params.yaml would accept."""

from pathlib import Path

import pytest
from ruamel.yaml import YAML

from threatscope.config.params import Params
from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.studies.study import _Baseline, _fit_paper_table
from threatscope.pipeline.studies.tables import TABLES, choose_table

PARAMS = Params.parse(YAML(typ="safe").load(Path(__file__).parents[3] / "params.yaml"), "params.yaml")


def trainings(name, entry=None, **changes):
    table, model = choose_table(name, None, {}, PARAMS.models)
    train = PARAMS.model(model).train.model_dump(exclude_unset=True) | (entry or {}) | changes
    baseline, table = _fit_paper_table(_Baseline(PARAMS, name, model, train, Path()), table, changes)
    return {row: baseline.settings(row_changes).train for row, row_changes in table.items()}


@pytest.mark.parametrize("name", TABLES)
def test_every_row_has_settings_of_its_own(name):
    rows = trainings(name).values()
    assert len({repr((row.architecture, row.data, row.pixels, row.only)) for row in rows}) == len(TABLES[name])


def test_lims_main_table_is_whole():
    rows = trainings("lim-detectors", image_size=416).values()
    assert [(row.architecture.stock_name, row.architecture.doam, row.architecture.lim) for row in rows] == [
        (network, *switches)
        for network in ("ssd-m", "fcos-m", "yolov5s")
        for switches in ((False, None), (True, None), (False, "replace"))
    ]
    assert [row.image_size for row in rows] == [None] * 3 + [416] * 6


def test_each_row_starts_from_its_own_familys_published_weights():
    rows = trainings("eod-baselines", weights="coco")
    assert rows["yolov8m"].published_weights == "yolov8m.pt"
    assert rows["qaga"].published_weights.startswith("swin_tiny")
    assert rows["qaga"].paper == "qaga"


@pytest.mark.parametrize("name", TABLES)
def test_the_models_own_backbone_leaves_a_papers_table_as_it_is(name, caplog):
    on_timm = {"backbone": "convnext_atto", "backbone_lr": 1e-4, "weights": "gema@champion"}
    assert trainings(name, on_timm) == trainings(name)
    assert "leaves out backbone, backbone_lr, weights" in caplog.text


def test_a_backbone_that_is_asked_for_is_used_unless_the_table_is_about_the_backbone():
    assert {row.architecture.backbone for row in trainings("lim-ablation", backbone="resnet18").values()} == {
        "resnet18"
    }
    with pytest.raises(ThreatscopeError, match="gelan: backbone edits the network's own backbone"):
        trainings("gema-ablation", backbone="resnet18")
