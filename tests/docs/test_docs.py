"""The manual is run, not only read."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import pytest
import typer
from ruamel.yaml import YAML

from threatscope import Detector
from threatscope.cli.commands import create_app
from threatscope.config.params import ModelSettings
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.sample.folders import write_sample
from threatscope.datasets.sample.marker import MARKER
from threatscope.runtime.bundle import WEIGHTS

from projects import command, editing, free_port, started

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SOURCE_PATH = re.compile(r"[` ]((?:[a-z_]+/)+(?:\w+\.py)?)`")  # A module or a folder, at the end of a code span.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_the_options_shown_and_links_lead_somewhere(page):
    for line in (line for kind, text in BLOCK.findall(page.read_text()) if kind == "sh" for line in text.splitlines()):
        if line.startswith("threatscope "):
            words = shlex.split(line.partition(" &")[0], comments=True)[1:]
            chosen = typer.main.get_command(create_app(words[0]))
            while hasattr(chosen, "commands"):
                chosen = chosen.commands[words.pop(0)]
            chosen.make_context(line, words)
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.is_file()
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_path_that_a_page_names_exists(page):
    folders = [ROOT / "src" / "threatscope", ROOT]
    # A path into one of these is ours. Any other, such as releases/ or my_network.py, is the user's.
    top_level = {init.parent.name for init in folders[0].glob("*/__init__.py")} | {"src", "tests", "benchmarks"}
    paths = [path for path in SOURCE_PATH.findall(page.read_text()) if path.split("/")[0] in top_level]
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
    if page.name == "architecture.md":
        assert top_level - {path.split("/")[0] for path in paths} <= {"benchmarks"}


def test_every_model_setting_is_in_the_manual():
    manual = (ROOT / "docs" / "params.md").read_text()
    for section in ModelSettings.model_fields.values():
        assert [name for name in section.annotation.model_fields if not re.search(rf"[`.]{name}[`.]", manual)] == []


def merge(into, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and key in into:
            merge(into[key], value)
        else:
            into[key] = value


def deliver(home):
    """Generated scans, as the page describes them. Some of the second delivery's guns have a new name."""
    for seed, (name, images) in enumerate((("scans", 300), ("new-scans", 100))):
        write_sample("body", home / name, images, seed)
        (home / name / MARKER).unlink()
        new = (pl.col("class") == "gun") & (pl.col("xmin") % 2 < seed)
        named = pl.when(new).then(pl.lit("GA")).otherwise(pl.col("class").replace("person", "HUMAN")).alias("class")
        pl.read_csv(home / name / "boxes.csv").with_columns(named).write_csv(home / name / "boxes.csv")
    (home / "one-scan.jpg").write_bytes((home / "scans" / "images" / "scan_0000.jpg").read_bytes())


def test_the_walkthrough_works_in_an_odd_folder_with_no_git_identity(tmp_path, monkeypatch):
    deliver(tmp_path)
    (folder := tmp_path / "étude à deux").mkdir()
    port, said = free_port(), {}
    nobody = {f"GIT_{role}_{key}": "" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    with ExitStack() as servers:
        for kind, text in BLOCK.findall((ROOT / "docs" / "walkthrough.md").read_text()):
            if kind == "yaml":
                with editing(ProjectPaths(folder)) as params:
                    merge(params, YAML(typ="safe").load(text))
                    for name, model in params["models"].items():  # Smaller, and with a gate to match.
                        steps = min(model["train"]["steps"], 200 if name == "fer" else 2)
                        merge(model["train"], {"steps": steps, "image_size": 96, "batch": 8})
                        model["package"] = {"runtime": "torch"}
                        margins = dict.fromkeys(("overall", "classes", "slices"), 0.5)
                        model["gate"] = {"floors": {"map50": 0.1, "pd": 0.1}, "margins": margins}
                continue
            for line in text.replace(":8000", f":{port}").splitlines():
                if line.startswith("cd "):
                    folder = (folder / line[3:]).resolve()
                elif line.endswith("&"):
                    servers.enter_context(started(folder, *line[:-1].split(), "--port", port))
                else:
                    done = said[line] = command(folder, "bash", "-c", line, check=False, HOME=str(tmp_path), **nobody)
                    assert (done.returncode, "Traceback" in done.said) == ("exits with 1" in line, False), done.said

    history = said["threatscope history fer"].stdout
    assert re.findall(r":\d\d  (\w+) +(\d)", history) == [
        ("promote", "1"),
        ("promote", "2"),
        ("refused", "3"),
        ("rollback", "1"),
    ]
    monkeypatch.chdir(folder.parent / "mine")
    assert (folder / "models" / "fer" / WEIGHTS).read_bytes() == Detector.load("fer/1").bundle.files[WEIGHTS]
