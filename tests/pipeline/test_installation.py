"""DVC notices an upgrade by itself."""

import json
import os
import shutil

import pytest

from threatscope.pipeline.dvc import dvc_command, stale_stages
from threatscope.pipeline.installation import link_installation, write_fingerprints
from threatscope.pipeline.project.create import copy_template, create

from projects import command, reproduce_in_process


def install(site, name, version):
    for earlier in site.glob(f"{name}-*"):
        shutil.rmtree(earlier)
    (site / f"{name}-{version}.dist-info").mkdir(parents=True)
    (site / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of distributions' metadata, which comes before the real one."""
    for name in ("torch", "pillow", "mlflow"):
        install(tmp_path / "site", name, "1.0")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    return tmp_path / "site"


def test_plain_dvc_sees_that_a_library_was_upgraded(tmp_path, site):
    project = create(tmp_path / "project", 50, ["xray"])
    reproduce_in_process(project, "ingest@xray")
    install(site, "mlflow", "2.0")
    assert stale_stages(project, "ingest@xray") == []

    install(site, "torch", "2.0")
    status = json.loads(command(project.root, *dvc_command("status", "--json", "prepare", "ingest@xray")).stdout)
    assert list(status) == ["prepare"]
    said = command(project.root, *dvc_command("repro", "ingest@xray")).said
    assert "torch is 2.0 here, and was 1.0. That can change the results of: train, package, evaluate, trial." in said
    assert "Stage 'ingest@xray' didn't change" in said
    assert stale_stages(project, "ingest@xray") == []

    install(site, "pillow", "2.0")
    reproduce_in_process(project, "prepare")
    assert stale_stages(project, "ingest@xray") == ["ingest@xray"]


def test_opening_a_project_does_not_hide_an_upgrade_and_shows_another_environment(tmp_path, site, monkeypatch):
    project = copy_template(tmp_path / "project")
    reproduce_in_process(project, "prepare")
    link_installation(project)
    assert stale_stages(project, "prepare") == []

    install(tmp_path / "other", "torch", "2.0")
    monkeypatch.syspath_prepend(tmp_path / "other")
    link_installation(project)
    assert stale_stages(project, "prepare") == ["prepare"]
    assert "torch: 1.0\n" in project.fingerprint("train").read_text()


def test_a_fingerprint_of_release_0_1_0_is_replaced(tmp_path):
    project = copy_template(tmp_path)
    project.fingerprint("train").parent.mkdir(parents=True)
    project.fingerprint("train").write_text("0" * 64 + "\n")
    write_fingerprints(project)
    assert project.fingerprint("train").read_text().startswith("code: ")
    assert (project.package_link / "py.typed").is_file(), "that release's dvc.yaml watches this link"
