"""Makes a new project from the template, with the synthetic sample datasets."""

import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

from threatscope.config.params import dump_yaml, keep_only_models, load_params, read_editable_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError, UsageError, format_list
from threatscope.core.files import defer_ctrl_c, write_atomically
from threatscope.datasets.sample.folders import SAMPLE_IMAGE_COUNT, SAMPLES, write_sample
from threatscope.datasets.sample.marker import MARKER
from threatscope.pipeline.dvc import ignore_in_git, repository, track
from threatscope.pipeline.installation import PACKAGE_FOLDER

# Each file's name in the package's template folder, and in a project.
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


def create(folder: Path, images: int = SAMPLE_IMAGE_COUNT, only: Collection[str] = ()) -> ProjectPaths:
    """Make a project with all of the sample's datasets, or `only` some, and with their models.

    Each dataset gets `images` images. A call that was interrupted can be made again.
    """
    if unknown := set(only) - SAMPLES.keys():
        raise UsageError(f"The sample has no dataset {min(unknown)!r}. It has {format_list(SAMPLES)}.")
    project = ProjectPaths(folder.resolve())
    unfinished = project.local / "unfinished"  # Its presence lets a second call go on where the first was stopped.
    if not unfinished.exists():
        with defer_ctrl_c():
            copy_template(folder)
            if only:
                _keep_only_datasets(project, only)
            write_atomically(unfinished, b"")
    add_missing_samples(project, images)
    unfinished.unlink()
    return project


def _keep_only_datasets(project: ProjectPaths, datasets: Collection[str]) -> None:
    params = read_editable_yaml(project.params)
    models = [name for name, model in params["models"].items() if model["train"]["dataset"] in datasets]
    keep_only_models(params, models)
    write_atomically(project.params, dump_yaml(params))


def copy_template(folder: Path) -> ProjectPaths:
    """Make `folder` a git and DVC project with the template's files and no data. Nothing is overwritten."""
    extendable = (".gitignore", ".dvcignore")  # These are lists, so the user's own can be extended.
    taken = [name for name in TEMPLATE.values() if (folder / name).exists() and name not in extendable]
    if taken:
        raise ThreatscopeError(
            f"{folder} already has {format_list(taken)}, and nothing was changed. Choose another folder."
        )
    if shutil.which("git") is None:
        raise ThreatscopeError("git is not installed, and DVC needs it. Install git.")
    (folder / ".dvc").mkdir(parents=True, exist_ok=True)
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    for name, target in TEMPLATE.items():
        source = PACKAGE_FOLDER / "template" / name
        if source.is_dir():
            shutil.copytree(source, folder / target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            with (folder / target).open("ab") as file:
                if file.tell():  # The user's own list may lack its last line's end.
                    file.write(b"\n")
                file.write(source.read_bytes())
    return ProjectPaths(folder.resolve())


def add_missing_samples(project: ProjectPaths, images: int = SAMPLE_IMAGE_COUNT) -> list[str]:
    """Generate the sample datasets that params.yaml names and the project lacks, and return their names.

    A dataset that DVC tracks is never missing, because it may only be waiting for `dvc pull`.
    """
    names = [name for name in load_params(project.params).datasets if name in SAMPLES]
    untracked = [name for name in names if not project.raw(f"{name}.dvc").exists()]
    missing = [name for name in untracked if not project.raw(name).exists()]
    for name in missing:
        draft = project.local / "sample"  # So that an interrupted run leaves no half of a sample.
        shutil.rmtree(draft, ignore_errors=True)
        write_sample(name, draft, images)
        project.raw(name).parent.mkdir(parents=True, exist_ok=True)
        with repository(project) as repo:
            ignore_in_git(repo, project.raw(name))
        draft.rename(project.raw(name))
    samples = [project.raw(name) for name in untracked if (project.raw(name) / MARKER).is_file()]
    if samples:
        with repository(project) as repo:
            track(repo, *samples)
    return missing
