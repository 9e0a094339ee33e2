"""The table of label formats."""

import re
from pathlib import Path

import pytest

from threatscope.core.errors import UsageError
from threatscope.datasets.formats.readers import FORMATS

from builders import read, voc


def test_an_unknown_format_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(UsageError, match=r"'pascal', but the formats are yolo, coco, voc, .*sixray"):
        read(tmp_path, {"a.jpg": 1, "a.xml": voc()}, format="pascal")


def test_the_manual_lists_exactly_the_formats_that_are_read():
    manual = (Path(__file__).parents[3] / "docs" / "formats.md").read_text()
    first_table = manual.partition("| `--format` |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| `([a-z-]+)`", first_table, re.MULTILINE)) == set(FORMATS)
