"""Makes a project, and the sample in it."""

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
    """With the sample's datasets, or `only` some, and their models. An interrupted call can be made again."""
    if unknown := set(only) - SAMPLES.keys():
        raise UsageError(f"The sample has no dataset {min(unknown)!r}. It has {format_list(SAMPLES)}.")
    project = ProjectPaths(folder.resolve())
    if not (unfinished := project.local / "unfinished").exists():
        with defer_ctrl_c():
            copy_template(folder)
            if only:
                params = read_editable_yaml(project.params)
                keep_only_models(
                    params, [name for name, own in params["models"].items() if own["train"]["dataset"] in only]
                )
                write_atomically(project.params, dump_yaml(params))
            write_atomically(unfinished, b"")
    add_missing_samples(project, images)
    unfinished.unlink()
    return project


def copy_template(folder: Path) -> ProjectPaths:
    # These two are lists, so the user's own can be extended.
    if taken := [
        name for name in TEMPLATE.values() if (folder / name).exists() and name not in (".gitignore", ".dvcignore")
    ]:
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
                file.write(b"\n" * bool(file.tell()) + source.read_bytes())
    return ProjectPaths(folder.resolve())


def add_missing_samples(project: ProjectPaths, images: int = SAMPLE_IMAGE_COUNT) -> list[str]:
    """A dataset that DVC tracks is never missing: it may only be waiting for `dvc pull`."""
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
    if samples := [project.raw(name) for name in untracked if (project.raw(name) / MARKER).is_file()]:
        with repository(project) as repo:
            track(repo, *samples)
    return missing
