import pytest

from registries import copy_of, register_once, reset


@pytest.fixture(scope="module")
def registered(trained, tmp_path_factory):
    """This module's own copy of the project with five versions."""
    return copy_of(register_once(trained), tmp_path_factory.mktemp("registry") / "project")


@pytest.fixture
def project(registered, monkeypatch):
    """The five versions, with no record yet, as the current folder."""
    reset(registered)
    monkeypatch.chdir(registered.root)
    return registered
