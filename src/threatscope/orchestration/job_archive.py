"""Packs what a GPU worker needs to run one stage. The files are taken as they are, whether committed or not."""

import hashlib
import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.dvc import is_stale, repository, stage_at
from threatscope.pipeline.teaching_inputs import watch_all_inputs
from threatscope.pipeline.user_parts import files_named_by
from threatscope.release.lineage.seen_lists import find_seen_list
from threatscope.runtime.bundle import MANIFEST

CODE_FOLDER = ".threatscope/local/code"  # The archive's copy of threatscope lies here, inside the worker's project.
MOST_FOLDER_BYTES = 512 << 20  # Of unlabelled images in an archive, which both sides hold in memory.


class JobKeys(NamedTuple):
    """Where one job's objects lie in the team's bucket."""

    job_id: str

    @property
    def work(self) -> str:
        """The prefix of all that is deleted once the job has succeeded."""
        return f"jobs/{self.job_id}/work/"

    @property
    def archive(self) -> str:
        """The zip of the job's files."""
        return f"{self.work}archive.zip"

    @property
    def checkpoints(self) -> str:
        """The prefix of the training's checkpoints."""
        return f"{self.work}checkpoints/"

    @property
    def result(self) -> str:
        """The stage's entry for dvc.lock, which the worker writes when the outputs are in the remote."""
        return f"jobs/{self.job_id}/result.json"


@dataclass(frozen=True)
class JobArchive:
    """The inputs of one stage, for a worker that has no copy of the project."""

    stage: str  # As `dvc repro` takes it, such as train@gema.
    job_id: str  # A hash of the stage's command and inputs, so that a repeated job finds its checkpoints and result.
    data: list[str]  # The outputs of earlier stages that it reads. The worker pulls them from DVC's remote.
    files: dict[str, Path]  # The files for the zip, by their names in it: settings, pretrained weights and code.

    @classmethod
    def for_stage(cls, project: ProjectPaths, address: str) -> Self:
        """List what the stage at `address` needs. The stages before it must have run."""
        params = load_params(project.params)
        watch_all_inputs(project, params)  # A teacher may have been packaged since `prepare` ran.
        with repository(project) as repo:
            stage = stage_at(repo, project, address)
            input_hashes = [(dependency.def_path, dependency.get_hash().value) for dependency in stage.deps]
            dependencies = [Path(dependency.fs_path) for dependency in stage.deps]
            cached_outputs = [Path(out.fs_path) for out in repo.index.outs if out.use_cache]
        job_id = hashlib.sha256(repr([stage.cmd, *input_hashes]).encode()).hexdigest()[:32]

        data = [output for output in cached_outputs if any(path.is_relative_to(output) for path in dependencies)]
        paths = []
        for dependency in dependencies:
            if any(dependency.is_relative_to(output) for output in data):
                continue
            if dependency.is_symlink() and dependency.is_dir():  # The unlabelled images.
                folder = _target_in_project(project, dependency)
                outputs = _current_outputs_holding(project, folder, cached_outputs)
                data += outputs
                paths += [] if outputs else _files_to_send(project, folder)
            else:
                paths += [dependency, *_linked_files(project, dependency)]
                paths += [project.root / file for file in files_named_by(dependency)]
        paths += _project_files(project, Path(stage.path), data)
        # A teacher and unlabelled images are checked against the ledger.
        paths += [project.ledger(dataset) for dataset in params.datasets]
        files = {project.relative(path): path for path in paths if path.is_file()} | _code_files(project)
        return cls(address, job_id, [project.relative(output) for output in data], files)

    def to_zip(self) -> bytes:
        """Return a zip of `files`. Links are stored as the files that they point to."""
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", strict_timestamps=False) as archive:
            for name, path in sorted(self.files.items()):
                archive.write(path, name)
        return content.getvalue()


def _project_files(project: ProjectPaths, pipeline_file: Path, data: list[Path]) -> list[Path]:
    """Return the files with which DVC can pull `data` and run a stage of `pipeline_file`. Some may not exist."""
    paths = [project.params, project.root / ".dvcignore", project.root / ".dvc" / "config"]
    for dvc_yaml in (project.root / "dvc.yaml", pipeline_file):  # A study has a dvc.yaml of its own.
        paths += [dvc_yaml, dvc_yaml.with_suffix(".lock")]
    return paths + [Path(f"{output}.dvc") for output in data]


def _linked_files(project: ProjectPaths, dependency: Path) -> list[Path]:
    """Return the file that a dependency links to, as pretrained weights and teachers do.

    A file of a bundle brings the rest of that bundle, and the list of the images that it has seen.
    """
    target = _target_in_project(project, dependency)
    folder = target.parent
    if not (folder / MANIFEST).is_file():
        return [target]
    files = list(folder.iterdir())
    if seen_list := find_seen_list(project, folder):
        seen_list = _target_in_project(project, seen_list)
        files += [seen_list, seen_list.with_name(MANIFEST)]  # A run's manifest says whose list it is.
    return files


def _current_outputs_holding(project: ProjectPaths, folder: Path, cached_outputs: list[Path]) -> list[Path]:
    """Return the output of DVC's that holds `folder`, if one does. It is refused if DVC has an earlier state of it."""
    outputs = [output for output in cached_outputs if folder.is_relative_to(output)]
    for name in map(project.relative, outputs):
        if (project.root / f"{name}.dvc").is_file() and is_stale(project, f"{name}.dvc"):
            raise ThreatscopeError(f"{name} has changed, and a worker would pull it as it was. Run `dvc add {name}`.")
    return outputs


def _files_to_send(project: ProjectPaths, folder: Path) -> list[Path]:
    """Return all files of a folder that DVC does not hold, if they are small enough for an archive."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    if sum(path.stat().st_size for path in files) > MOST_FOLDER_BYTES:
        name = project.relative(folder)
        raise ThreatscopeError(
            f"{name} is over {MOST_FOLDER_BYTES >> 20} MiB, which is too much to send with a job. "
            f"Run `dvc add {name}`, and workers will pull it from the bucket."
        )
    return files


def _target_in_project(project: ProjectPaths, dependency: Path) -> Path:
    """Return the path that a dependency stands for, after any links. One outside the project is refused."""
    root = project.root.resolve()
    resolved = dependency.resolve()
    if not resolved.is_relative_to(root):
        raise ThreatscopeError(f"{resolved} lies outside the project, so it cannot go to a worker. Move it inside.")
    return project.root / resolved.relative_to(root)


def _code_files(project: ProjectPaths) -> dict[str, Path]:
    """Return the files of the threatscope that runs the project's stages, by their names in the archive."""
    package = project.package_link.resolve()
    files = {}
    for path in package.rglob("*"):
        relative = path.relative_to(package)
        if path.is_file() and not {"template", "__pycache__"}.intersection(relative.parts):
            files[f"{CODE_FOLDER}/threatscope/{relative.as_posix()}"] = path
    return files
