"""Stores a small project as this version writes it. Run it once for each release: python tests/stored/make.py"""

import json
import re
import sys
import tarfile
import tempfile
from contextlib import chdir
from importlib import metadata
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

import safetensors.torch
import torch

from threatscope.pipeline.dvc import dvc
from threatscope.pipeline.installation import PACKAGE_FOLDER
from threatscope.runtime.bundle import WEIGHTS, Bundle

from projects import DATA_STAGES, command, editing, run_stages, small_project

KEPT = (
    "params.yaml",
    "data/derived/xray/split",
    "data/derived/xray/original",
    "mlflow.db",
    "mlruns",
    "releases",
    "expected.json",
)
COARSE_LEVELS = re.compile(r"model\.(1[6-9]|2[01]|22\.cv\d\.[12])\.")  # Silent, so their weights do not matter.


def coarsened(content):
    """Each filter gets 15 values at most, and the deepest 3, so that the weights pack small."""
    tensors = safetensors.torch.load(content)
    for name, own in tensors.items():
        if own.ndim == 4 and own.numel() > 10_000:
            step = own.abs().amax((1, 2, 3), keepdim=True) / (7 if own.numel() < 100_000 else 1)
            tensors[name] = torch.zeros_like(own) if COARSE_LEVELS.match(name) else (own / step).round() * step + 0
    return safetensors.torch.save(tensors)


with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # MLflow stores the current folder.
    project = small_project(Path(scratch), network="yolov8", recipe="tuned", epochs=None, steps=150, image_size=96)

    def said(*arguments):
        return command(project.root, "threatscope", *arguments, "--json", check=False).stdout

    command(project.root, "git", "config", "user.email", "test@example.com")
    run_stages(project, "xray", "prepare", *DATA_STAGES)
    run_stages(project, "gema", "train")
    dvc(project, "commit", "--force", "--quiet", "prepare", "ingest", "validate", "split")
    trained = Bundle.load(project.model("gema").run)
    Bundle.create(trained.folder, coarsened(trained.files[WEIGHTS]), **dict(trained.manifest))
    for version, pfa in enumerate((0.05, 0.04), 1):
        with editing(project) as params:
            params["models"]["gema"]["package"] = {"alarm": {"pfa": pfa}, "runtime": "openvino"}
            params["models"]["gema"]["gate"] = {"latency_ms": 0.001}  # So that the record holds refusals.
        run_stages(project, "gema", "package", "evaluate", "register")
        said("promote", f"gema/{version}")
        said("promote", f"gema/{version}", "--override", "--reason", "For the tests")
    said("rollback", "gema")
    images = [f"data/raw/xray/images/bag_000{number}.jpg" for number in range(5)]
    expected = {
        "history": json.loads(said("history", "gema")),
        "dataset": json.loads(said("status"))["datasets"]["xray"],
        "scans": list(map(json.loads, said("scan", "gema", *images).splitlines())),
    }
    (project.root / "expected.json").write_text(json.dumps(expected, indent=2))
    for path in project.root.glob("mlruns/**/MLmodel"):  # And where the package lies.
        path.write_text(path.read_text().replace(str(PACKAGE_FOLDER), "threatscope"))
    with tarfile.open(Path(__file__).with_name(f"{metadata.version('threatscope')}.tar.xz"), "w:xz", preset=9) as out:
        for name in (*KEPT, *images):
            out.add(
                project.root / name,
                name,
                filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False),
            )
