"""The fixtures that tests of the release and of promotion share. Their conftest.py files import them."""

import pytest


@pytest.fixture(scope="module")
def registered(trained, tmp_path_factory):
    """This module's own copy of the project with five versions."""
    from registries import copy_of, register_once  # Here, so that tests without a registry import no MLflow.

    return copy_of(register_once(trained), tmp_path_factory.mktemp("registry") / "project")


@pytest.fixture
def project(registered, monkeypatch):
    """The five versions, with no record yet, as the current folder."""
    from registries import reset

    reset(registered)
    monkeypatch.chdir(registered.root)
    return registered
