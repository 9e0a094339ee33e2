"""The two distributions come from one source, and their descriptions must not drift apart."""

import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from threatscope.cli.commands import COMMANDS
from threatscope.core.extras import EXTRA_BY_LIBRARY

ROOT = Path(__file__).parents[2]
FULL = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RUNTIME_FILE = tomllib.loads((ROOT / "runtime" / "pyproject.toml").read_text())
RUNTIME = RUNTIME_FILE["project"]
WHEEL = RUNTIME_FILE["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]


def by_name(requirements):
    return {requirement.name: requirement for requirement in map(Requirement, requirements)}


@pytest.mark.parametrize("key", ["version", "requires-python", "license", "scripts"])
def test_both_state_the_same(key):
    assert RUNTIME[key] == FULL[key]


def test_the_runtime_has_the_full_packages_bounds_and_what_its_bundled_libraries_need():
    full = by_name(FULL["dependencies"])
    bundled = WHEEL["bundled-libraries"]
    needed = by_name(text for name in bundled for text in metadata.requires(name) if ";" not in text)
    extras = [text for texts in RUNTIME["optional-dependencies"].values() for text in texts]
    for requirement in map(Requirement, [*RUNTIME["dependencies"], *extras]):
        if requirement.name in full:
            assert requirement.specifier == full[requirement.name].specifier, requirement
        else:
            assert requirement.name in needed
    assert needed.keys() - by_name(RUNTIME["dependencies"]).keys() == {"openvino-telemetry", "rich"}

    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    assert [name for name in bundled if pins[name] not in full[name].specifier] == []


def test_the_extra_that_an_error_names_installs_the_missing_library():
    for library, extra in EXTRA_BY_LIBRARY.items():
        (name,) = by_name(RUNTIME["optional-dependencies"][extra])
        assert library in {name, *by_name(metadata.requires(name) or [])}


def test_the_wheel_has_the_module_of_each_of_its_commands():
    modules = {f"/threatscope/cli/{commands.module}.py" for commands in COMMANDS if commands.in_runtime}
    assert modules <= set(WHEEL["own-files"])


def test_the_image_is_built_from_files_that_it_is_sent_with_the_pins_and_drops_root():
    dockerfile = (ROOT / "infra" / "Dockerfile.runtime").read_text()
    sent = re.findall(r"^!(.*)", (ROOT / "infra" / "Dockerfile.runtime.dockerignore").read_text(), re.MULTILINE)
    assert set(sent) == {"runtime", "src/threatscope", "constraints.txt", "LICENSE"}
    assert all((ROOT / name).exists() for name in sent)
    assert re.search(r"pip .*install .*--constraint /source/constraints\.txt", dockerfile)
    assert re.findall(r"^USER (.*)", dockerfile, re.MULTILINE) == ["1000"]
