"""Settings that name a class or a slice, against the data."""

import pytest

from threatscope.config.gate import Gate
from threatscope.config.training import Train
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.slices import select_slices
from threatscope.pipeline.project.create import copy_template
from threatscope.pipeline.stages.gate_names import check_gate_names

from builders import in_memory, read
from projects import editing, run_stages

TRAIN = {"dataset": "lane", "data": "split", "pixels": "original", "network": "gema"}
TABLE = "filename,class,xmin,ymin,xmax,ymax,Scanner ID\na.jpg,gun,1,1,30,30,A\nb.jpg,gun,1,1,30,30,Süd  2\n"


@pytest.mark.parametrize(("value", "image"), [("A", "a.jpg"), ("a", "a.jpg"), ("SÜD 2", "b.jpg")])
def test_a_slice_may_be_written_as_the_table_has_it(tmp_path, value, image):
    dataset = read(tmp_path, {"a.jpg": 1, "b.jpg": 2, "boxes.csv": TABLE}, slices=["Scanner ID"])
    only = Train.parse(TRAIN | {"only": {"Scanner ID": value}}, "params.yaml").only
    assert select_slices(dataset, only, "train.only").images["name"].to_list() == [image]
    with pytest.raises(ThreatscopeError, match=r"train\.only asks for scanner_id 'c', but .* have a, süd 2"):
        select_slices(dataset, {"scanner_id": "c"}, "train.only")


def test_two_spellings_of_one_slice_are_refused():
    with pytest.raises(ThreatscopeError, match="'scanner=A' and 'scanner=a' mean the same"):
        Gate.parse({"margins": {"named": {"scanner=A": 0.1, "scanner=a": 0.2}}}, "params.yaml")


def test_the_gates_names_are_checked_before_training(tmp_path):
    images = [
        {"name": "a", "split": "test", "uses": 1, "slice:difficulty": "hard"},
        {"name": "b", "split": "train", "uses": 1, "slice:difficulty": "normal"},
    ]
    dataset = in_memory(images, [("a", "gun", 1, 1, 9, 9)])
    check_gate_names("gema", Gate.parse({"margins": {"named": {"Difficulty=Hard": 0.1, "gun": 0.1}}}, ""), dataset)

    project = copy_template(tmp_path)
    dataset.save(project.derived("xray", "split"))
    with editing(project) as params:
        params["models"]["gema"]["gate"]["margins"]["named"] = {"gunn": 0.1, "difficulty=normal": 0.1}
    with pytest.raises(ThreatscopeError, match=r"named has difficulty=normal, gunn, but .* are gun, difficulty=hard"):
        run_stages(project, "gema", "train")
