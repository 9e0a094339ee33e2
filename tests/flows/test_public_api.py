"""A project holds copies of flows/ and prefect.yaml, so they may use only the names that we promise to keep."""

import ast
import inspect
import re
import sys
from pathlib import Path

import pytest
from prefect import Flow

import threatscope
import threatscope.flows

ROOT = Path(__file__).parents[2]
PUBLIC_NAMES = {"threatscope": threatscope.__all__, "threatscope.flows": threatscope.flows.__all__}
OTHER_PACKAGES = {"prefect", "pydantic", *sys.stdlib_module_names}


def imports_of(path):
    """Yield the module and the name of each import, in any function too. A plain `import` has no name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


@pytest.mark.parametrize("path", sorted((ROOT / "flows").glob("*.py")), ids=lambda path: path.name)
def test_a_flow_imports_only_public_names(path):
    imports = [(module, name) for module, name in imports_of(path) if module.partition(".")[0] not in OTHER_PACKAGES]
    assert imports
    assert [(module, name) for module, name in imports if name not in PUBLIC_NAMES.get(module, ())] == []


def test_prefect_yaml_names_only_public_names():
    paths = set(re.findall(r"threatscope(?:\.\w+)+", (ROOT / "prefect.yaml").read_text()))
    assert paths == {"threatscope.flows.deployed_from", "threatscope.flows.run_stage"}
    assert isinstance(threatscope.flows.run_stage, Flow)


def test_no_promised_name_has_gone():
    promised = "Case DriftReport Inbox Pipeline announce deployed_from drift_at_server drift_in_sources open_cases"
    promised += " run_stage run_study show_table take_in working_copy"
    assert set(promised.split()) <= set(threatscope.flows.__all__)


@pytest.mark.parametrize("name", threatscope.flows.__all__)
def test_each_public_name_has_a_docstring_and_is_in_the_manual(name):
    assert inspect.getdoc(getattr(threatscope.flows, name))
    assert re.search(rf"`(threatscope\.flows\.)?{name}[`(]", (ROOT / "docs" / "team.md").read_text())
