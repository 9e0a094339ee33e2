"""`check` from Python."""

import json

import pytest

import threatscope
from threatscope.api.options import ReadOptions
from threatscope.cli import read_options
from threatscope.datasets.sample.folders import write_sample


@pytest.fixture
def folder(tmp_path):
    write_sample("xray", tmp_path / "xray", 12)
    return tmp_path / "xray"


def test_check_gives_tables_and_what_the_command_prints(folder, cli):
    (folder / "labels" / "bag_0001.txt").write_text("7 0.5 0.5 0.1 0.1\n")
    result = threatscope.check(folder)
    assert not result.passed
    assert len(result.images) == 12
    assert result.findings.filter(severity="error")["file"].item().endswith("bag_0001.txt")
    assert cli("check", folder).out == f"{result}\n"
    assert json.loads(cli("check", folder, "--json").out) == result.as_json()


def test_an_unknown_option_is_a_wrong_call(folder):
    with pytest.raises(threatscope.UsageError, match="contxt"):
        threatscope.check(folder, contxt=["person"])


def test_python_and_the_command_line_have_the_same_read_options():
    assert set(read_options._OPTIONS) == set(ReadOptions.__annotations__)


def test_every_public_name_exists_and_says_what_it_is():
    for name in threatscope.__all__:
        assert getattr(threatscope, name).__doc__
