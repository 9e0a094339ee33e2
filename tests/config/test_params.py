import io
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from threatscope.config.overrides import apply_overrides
from threatscope.config.params import Params, dump_yaml, load_params, read_yaml
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError

PARAMS = Path(__file__).parents[2] / "params.yaml"


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("models.gema.train.learning_rate", 0.1, "models.gema.train.learning_rate is not a setting"),
        ("models.gema.train.lr", -1, "models.gema.train.lr is -1"),
        ("models.gema.train.lr", "fast", "models.gema.train.lr is 'fast'"),
        ("models.gema.train.lr", float("nan"), "models.gema.train.lr is nan"),
        ("models.gema.train.epochs", True, "models.gema.train.epochs is True"),
        ("models.gema.train.image_size", 100, "multiple of 32"),
        ("models.gema.train.network", "gemma", "'gemma' is not one of gema"),
        ("models.gema.train.size", "q", "no size 'q'"),
        ("models.gema.train.switches", {"inner_ratio": 3}, "switches.inner_ratio is 3"),
        ("models.gema.train.switches", {"bottleneck_share": 0.4}, "replace the same blocks"),
        ("models.gema.train.dataset", "xrya", "is 'xrya', but the datasets are xray"),
        ("models.gema.train.pixels", "denoised", "datasets.xray.denoise.wiener is not set"),
        ("models.gema.package.alarm.pfa", 5, "models.gema.package.alarm.pfa is 5"),
        ("models.gema.package.alarm.pfa_by_class", {"gnu": 0.1}, "names 'gnu'"),
        ("models.a;b", {}, "'a;b' cannot be a name"),
        ("datasets.body.denoise.wiener", 4, "4 is even"),
        ("datasets.body.split.val", 0.9, "nothing to train on"),
        ("datasets.body.ingest.context", ["human"], "context names human"),
        ("datasets.body.ingest.pattern", "(.*)", "named group"),
        ("datasets.body.balance", None, "should be a map"),
        ("trackin", {}, "trackin is not a setting"),
    ],
)
def test_a_bad_setting_is_refused_by_name(key, value, said):
    values = section = read_yaml(PARAMS)
    *parents, last = key.split(".")
    for parent in parents:
        section = section[parent]
    section[last] = value
    with pytest.raises(ThreatscopeError, match=r"params\.yaml") as refusal:
        Params.parse(values, "params.yaml")
    assert said in str(refusal.value)


def test_broken_yaml_and_repeated_keys_are_refused(tmp_path):
    for text in ("models: [", PARAMS.read_text() + "\ntracking: {}\n"):
        (tmp_path / "params.yaml").write_text(text)
        with pytest.raises(ThreatscopeError, match="not valid YAML"):
            load_params(tmp_path / "params.yaml")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "params.yaml").write_bytes(
        PARAMS.read_text().replace("0.004", "4e-3").replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert load_params(tmp_path / "params.yaml") == load_params(PARAMS)


def train(**changes):
    return Train(**apply_overrides({"dataset": "d", "data": "split", "pixels": "original", "network": "eod"}, changes))


@pytest.mark.parametrize("recipe", ["quick", "paper", "tuned"])
def test_the_recipe_does_not_change_the_architecture(recipe):
    assert train(recipe=recipe).architecture.bottleneck_share == 0.4
    assert train(recipe=recipe, **{"switches.bottleneck_share": 0.6}).architecture.bottleneck_share == 0.6


@pytest.mark.parametrize(
    ("network", "weights", "file"),
    [
        ("eod", "coco", "yolov8m.pt"),
        ("yolov5s", "coco", "yolov5su.pt"),
        ("gema-seg", "coco", "yolov8n-seg.pt"),
        ("gema", "yolov8n", "yolov8n.pt"),
        ("gema", "best.pt", None),
        ("gema", None, None),
    ],
)
def test_only_a_published_name_is_a_download(network, weights, file):
    assert train(network=network, weights=weights).published_weights == file


def test_null_is_written_out_without_changing_how_others_write_yaml():
    assert dump_yaml({"epochs": None}) == b"epochs: null\n"
    others = io.BytesIO()
    YAML().dump({"epochs": None}, others)
    assert others.getvalue() == b"epochs:\n"
