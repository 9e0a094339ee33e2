"""Stores a small project as this version writes it. Run it once for each release: python tests/stored/make.py"""

import json
import re
import sys
import tarfile
import tempfile
import tomllib
from contextlib import chdir
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

import safetensors.torch
import torch

from threatscope.pipeline.dvc import dvc
from threatscope.pipeline.installation import PACKAGE_FOLDER
from threatscope.runtime.bundle import WEIGHTS, Bundle

from projects import DATA_STAGES, command, editing, run_stages, small_project

# What git does not hold. The archive has these beside every file that git would take.
IGNORED_BUT_STORED = ("data/raw/xray", "data/derived/xray/split", "data/derived/xray/original", "mlflow.db", "mlruns")
COARSE_LEVELS = re.compile(r"model\.(1[6-9]|2[01]|22\.cv\d\.[12])\.")  # Silent, so their weights do not matter.


def coarsen_weights(content):
    """Round each filter to 15 values at most, and the deepest to 3, so that the weights compress well."""
    tensors = safetensors.torch.load(content)
    for name, tensor in tensors.items():
        if tensor.ndim != 4 or tensor.numel() <= 10_000:
            continue
        steps = 7 if tensor.numel() < 100_000 else 1
        step = tensor.abs().amax((1, 2, 3), keepdim=True) / steps
        rounded = (tensor / step).round() * step + 0  # Adding 0 turns -0.0 into 0.0.
        tensors[name] = torch.zeros_like(tensor) if COARSE_LEVELS.match(name) else rounded
    return safetensors.torch.save(tensors)


def output_of(project, *arguments):
    return command(project.root, "threatscope", *arguments, "--json", check=False).stdout


def train(folder):
    project = small_project(folder, network="yolov8", recipe="tuned", epochs=None, steps=150, image_size=96)
    command(project.root, "git", "config", "user.email", "test@example.com")
    run_stages(project, "xray", "prepare", *DATA_STAGES)
    run_stages(project, "gema", "train")
    dvc(project, "commit", "--force", "--quiet", "prepare", "ingest", "validate", "split")
    trained = Bundle.load(project.model("gema").run)
    Bundle.create(trained.folder, coarsen_weights(trained.files[WEIGHTS]), **dict(trained.manifest))
    return project


def fill_record(project):
    """Have two versions refused and then promoted by override, and roll the second back."""
    for version, pfa in enumerate((0.05, 0.04), 1):
        with editing(project) as params:
            params["models"]["gema"]["package"] = {"alarm": {"pfa": pfa}, "runtime": "openvino"}
            params["models"]["gema"]["gate"] = {"latency_ms": 0.001}  # No model is that fast.
        run_stages(project, "gema", "package", "evaluate", "register")
        output_of(project, "promote", f"gema/{version}")
        output_of(project, "promote", f"gema/{version}", "--override", "--reason", "For the tests")
    output_of(project, "rollback", "gema")


def write_expected(project):
    images = [f"data/raw/xray/images/bag_000{number}.jpg" for number in range(5)]
    expected = {
        "history": json.loads(output_of(project, "history", "gema")),
        "dataset": json.loads(output_of(project, "status"))["datasets"]["xray"],
        "scans": list(map(json.loads, output_of(project, "scan", "gema", *images).splitlines())),
    }
    (project.root / "expected.json").write_text(json.dumps(expected, indent=2))


def without_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_archive(project):
    for path in project.root.rglob("MLmodel"):  # MLflow stores where the package lies.
        path.write_text(path.read_text().replace(str(PACKAGE_FOLDER), "threatscope"))
    in_git = project.git("ls-files", "--cached", "--others", "--exclude-standard", "--", ":!releases").splitlines()
    version = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz"), "x:xz", preset=9) as archive:
        for name in (*in_git, *IGNORED_BUT_STORED, "releases"):
            archive.add(project.root / name, name, filter=without_owner)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # MLflow stores the current folder.
        project = train(Path(scratch))
        fill_record(project)
        write_expected(project)
        write_archive(project)
