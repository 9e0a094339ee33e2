"""docs/python.md covers the public API."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest

import threatscope

GUIDE = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
CODE = " ".join(re.findall(r"```.*?```|`[^`]+`", GUIDE, re.DOTALL))
WORDS_IN_CODE = set(re.findall(r"\w+", CODE))
# The package's own parts call these. Users do not.
INTERNAL = {"blocks", "read", "run", "from_added", "attach_plotter"}
INTERNAL_TO_DETECTOR = {"scan_named", "predict", "prepare", "split_into_tiles", "median_latency_ms", "project"}
INTERNAL_TO_DETECTOR |= {"predict_prepared", "expected_views"}
# The guide only names these, for the author of a network. Their docstrings describe their members.
FOR_NETWORKS = {"Batch", "CandidateBatch", "Loss", "Model", "ModelInterface", "Network", "Targets", "Traits"}


@pytest.mark.parametrize("name", threatscope.__all__)
def test_every_public_name_and_its_members_are_in_the_guide(name):
    value = getattr(threatscope, name)
    members = set(vars(value)) if isinstance(value, type) and not issubclass(value, Exception) else set()
    if dataclasses.is_dataclass(value):
        members |= {field.name for field in dataclasses.fields(value)}
    members -= INTERNAL_TO_DETECTOR if name == "Detector" else INTERNAL
    if name in FOR_NETWORKS:
        members = set()
    assert {word for word in {name, *members} if not word.startswith("_")} - WORDS_IN_CODE == set()


def test_the_guides_code_uses_only_names_that_exist():
    owners = {"threatscope": threatscope, "project": threatscope.Project, "detector": threatscope.Detector}
    for block in re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL):
        for node in ast.walk(ast.parse(block)):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in owners:
                assert hasattr(owners[node.value.id], node.attr), node.attr
