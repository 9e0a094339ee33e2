"""Makes a project, and the sample in it."""

import shutil
import subprocess
from pathlib import Path

from threatscope.config.params import load_params
from threatscope.data.sample.folders import IMAGES, SAMPLES, write_sample
from threatscope.errors import ThreatscopeError, listing
from threatscope.project.layout import Project
from threatscope.project.pipeline import dvc
from threatscope.project.stamps import PACKAGE

# In the repository these are links to its own files, and the wheel holds what they point to.
TEMPLATE = {
    "params.yaml": "params.yaml",
    "pipeline.yaml": "dvc.yaml",
    "dvcignore": ".dvcignore",
    "gitignore": ".gitignore",
    "dvc-config": ".dvc/config",
    "dvc-gitignore": ".dvc/.gitignore",
    "deployments.yaml": "prefect.yaml",
    "flows": "flows",
}


def create(folder: Path, images: int = IMAGES) -> Project:
    project = copy_template(folder)
    add_missing_samples(project, images)
    return project


def copy_template(folder: Path) -> Project:
    # These two are lists, so the user's own can be extended.
    if taken := [
        name for name in TEMPLATE.values() if (folder / name).exists() and name not in (".gitignore", ".dvcignore")
    ]:
        raise ThreatscopeError(
            f"{folder} already has {listing(taken)}, and nothing was changed. Choose another folder."
        )
    if shutil.which("git") is None:
        raise ThreatscopeError("git is not installed, and DVC needs it. Install git.")
    (folder / ".dvc").mkdir(parents=True, exist_ok=True)
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    for name, target in TEMPLATE.items():
        source = PACKAGE / "template" / name
        if source.is_dir():
            shutil.copytree(source, folder / target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            with (folder / target).open("ab") as file:
                file.write(b"\n" * bool(file.tell()) + source.read_bytes())
    return Project(folder.absolute())


def add_missing_samples(project: Project, images: int = IMAGES) -> list[str]:
    """A dataset that DVC tracks is never missing: it may only be waiting for `dvc pull`."""
    names = [name for name in load_params(project.params).datasets if name in SAMPLES]
    missing = [name for name in names if not (project.raw(name).exists() or project.raw(f"{name}.dvc").exists())]
    for name in missing:
        draft = project.local / "sample"  # So that an interrupted run leaves no half of a sample.
        shutil.rmtree(draft, ignore_errors=True)
        write_sample(name, draft, images)
        project.raw(name).parent.mkdir(parents=True, exist_ok=True)
        draft.rename(project.raw(name))
    if missing:
        dvc(project, "add", "--quiet", *(project.show(project.raw(name)) for name in missing))
    return missing
