"""Real projects and trainings for tests."""

import os
import signal
import socket
import subprocess
import sys
import time
import traceback
import urllib.request
from contextlib import chdir, contextmanager
from unittest.mock import patch

from filelock import FileLock
from ruamel.yaml import YAML

from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import Tracking
from threatscope.pipeline.dvc import repository, stage_environment
from threatscope.pipeline.project.create import create
from threatscope.pipeline.stages.dispatch import run_stage
from threatscope.release.audit_log.record import Record
from threatscope.release.registry.names import Reference
from threatscope.runtime.record.entries import Entry

DATA_STAGES = ("ingest", "validate", "split", "balance", "bootstrap", "denoise")


def command(folder, *arguments, check=True, **environment):
    """As from a shell. Libraries behave differently when they see pytest's variables, so those are left out."""
    done = subprocess.run(
        list(map(str, arguments)), cwd=folder, env=shell_environment(**environment), capture_output=True, text=True
    )
    done.said = done.stdout + done.stderr
    assert not check or done.returncode == 0, done.said
    return done


def shell_environment(**more):
    from threatscope.core.environment import OFFLINE

    plain = {
        key: value for key, value in stage_environment().items() if not key.startswith("PYTEST") and key not in OFFLINE
    }
    who = {
        f"GIT_{role}_{key}": value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in (("NAME", "Test"), ("EMAIL", "test@example.com"))
    }
    # Only what the libraries' own commands need. Our code must turn the rest off by itself.
    return plain | who | {"MLFLOW_DISABLE_TELEMETRY": "true"} | more


@contextmanager
def editing(project):
    yaml = YAML(typ="safe")
    params = yaml.load(project.params)
    yield params
    yaml.dump(params, project.params)


def small_project(folder, dataset="xray", images=60, **train):
    """One of the sample's datasets, with its model."""
    project = create(folder, images, [dataset])
    with editing(project) as params:
        for model in params["models"].values():
            model["train"] |= {"epochs": 1, "image_size": 64} | train
    return project


def whole_project(folder, images=60):
    project = create(folder, images)
    with editing(project) as params:
        for model in params["models"].values():
            model["train"] |= {"epochs": 1, "image_size": 64}
    return project


def run_stages(project, target, *stages):
    for stage in stages:
        run_stage(project, stage, target)


def reproduce_in_process(project, target):
    """`dvc repro`, but each stage's command runs in this process."""

    def run(stage, *_, **__):
        try:
            run_stage(project, *stage.cmd.split()[2:])
        except Exception:
            traceback.print_exc()  # DVC's error names only the stage.
            raise

    with chdir(project.root), repository(project) as repo, patch("dvc.stage.run.cmd_run", run):
        repo.reproduce(target)


def train_once(base):
    project = ProjectPaths(base / "trained")
    with FileLock(base / "trained.lock"):
        if not (project.model("gema").report / "report.html").exists():
            small_project(
                project.root,
                images=400,
                network="gema-seg",
                switches={"gelan": "neck"},
                epochs=None,
                steps=200,
                image_size=96,
                batch=8,
            )
            run_stages(project, "xray", *DATA_STAGES)
            run_stages(project, "gema", "train", "package", "evaluate")
    return project


def record_of(project, name="gema", uri=None):
    return Record(project, Tracking(), name, uri)


def put_in_service(project, number, name="gema", uri=None, action="promote"):
    """An entry with no gate before it, for tests of what follows the record."""
    record = record_of(project, name, uri)
    entries = record.sync()
    version = record.versions.resolve(Reference(name, number=number), entries)
    if record.versions.folders:
        record.versions.save_local_copy(version)
    facts = {"version": number, "bundle_sha256": version.sha256, "tags": dict(version.tags), "verdict": "pass"}
    return record.append(Entry(model=name, action=action, who="test", **facts), entries)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


@contextmanager
def started(folder, *arguments, **environment):
    """A process with its children, all killed at the end."""
    with (folder / "process.log").open("ab") as log:
        process = subprocess.Popen(
            list(map(str, arguments)),
            cwd=folder,
            env=shell_environment(**environment),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def mlflow_server(folder, port):
    def answers():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
        except OSError:
            return False

    folder.mkdir(exist_ok=True)
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--workers",
        1,
        "--backend-store-uri",
        f"sqlite:///{folder}/server.db",
    ]
    with started(
        folder,
        sys.executable,
        "-m",
        "mlflow",
        "server",
        *options,
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        MLFLOW_MODEL_CATALOG_URI="",
        DO_NOT_TRACK="1",
    ):
        wait_for(answers)
        yield
