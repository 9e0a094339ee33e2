"""The paths of a project's files and folders. dvc.yaml names the same paths."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from threatscope.core.errors import UsageError
from threatscope.core.files import read_json

COMMIT_VARIABLE = "THREATSCOPE_COMMIT"  # Tells a worker, whose copy has no git, which commit it runs.


@dataclass(frozen=True)
class ModelFolders:
    """The outputs of one model: its training run, its packaged bundle, and its evaluation report."""

    name: str
    run: Path
    bundle: Path
    report: Path


@dataclass(frozen=True)
class ProjectPaths:
    """The paths inside the project whose folder is `root`."""

    root: Path

    @classmethod
    def containing(cls, folder: Path) -> "ProjectPaths | None":
        """Return the project that `folder` lies in, or None if it lies in none."""
        for candidate in (folder.absolute(), *folder.absolute().parents):
            if (candidate / "params.yaml").is_file() and (candidate / ".dvc").is_dir():
                return cls(candidate)
        return None

    @classmethod
    def current(cls) -> "ProjectPaths":
        """Return the project that the current folder lies in. Raise UsageError if there is none."""
        return cls.at(Path.cwd())

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> "ProjectPaths":
        """Return the project that an existing folder is, or lies in. Raise UsageError if there is none."""
        folder = Path(folder).resolve()
        project = cls.containing(folder) if folder.is_dir() else None
        if project is None:
            raise UsageError(f"{folder} is not in a project. Go to one, or make one with `threatscope init`.")
        return project

    @property
    def main_root(self) -> Path:
        """The project's root, or the root of the project that `dvc exp` copied it from.

        The MLflow store and the checkpoints lie there, so that they outlive the copy.
        """
        parent = Path(os.environ.get("DVC_ROOT", self.root))
        return parent if self.root.is_relative_to(parent / ".dvc") else self.root

    @property
    def params(self) -> Path:
        """The settings file."""
        return self.root / "params.yaml"

    @property
    def database(self) -> Path:
        """MLflow's SQLite file, which is used unless the project is given another store."""
        return self.main_root / "mlflow.db"

    @property
    def local(self) -> Path:
        """The folder of files that only this machine needs. Git ignores it."""
        return self.root / ".threatscope" / "local"

    @property
    def releases(self) -> Path:
        """The folder of each model's audit log, which git holds, and of its champions' files, which DVC holds."""
        return self.main_root / "releases"

    @property
    def machine_releases(self) -> Path:
        """This machine's own copy of `releases`. It lies in git's folder, which no checkout or `git clean` touches."""
        git_folder = self.main_root / ".git"
        prefix = ""  # The project's path inside its repository.
        if not git_folder.is_dir():  # A worktree, a folder of a larger repository, or no repository at all.
            answer = self.git("rev-parse", "--git-common-dir", "--show-prefix") if shutil.which("git") else None
            if not answer:
                return ProjectPaths(self.main_root).local / "releases"
            common_folder, _, prefix = answer.partition("\n")
            git_folder = self.main_root / common_folder
        return git_folder / "threatscope" / prefix / "releases"

    @property
    def checkpoints(self) -> Path:
        """The folder of unfinished trainings. It lies outside DVC's outputs, which are deleted before a stage runs."""
        return ProjectPaths(self.main_root).local / "checkpoints"

    @property
    def parent_models(self) -> Path:
        """The folder of the registered versions that trainings start from, as NAME/VERSION."""
        return self.local / "donors"

    @property
    def teachers(self) -> Path:
        """The folder of the registered versions that trainings learn from, as NAME/VERSION."""
        return self.local / "teachers"

    def drop_checkpoint(self, folders: ModelFolders) -> None:
        """Delete the checkpoint of a finished training.

        Call this only once DVC has recorded the training. Until then, DVC would delete the outputs and start again.
        """
        name = read_json(folders.run / "run.json")["tags"]["checkpoint"]
        if name.isalnum():  # The name comes from a file, and must not lead out of the folder.
            shutil.rmtree(self.checkpoints / name, ignore_errors=True)

    @property
    def package_link(self) -> Path:
        """A link to the installed package. Job archives are filled from it, and release 0.1.0's dvc.yaml watches it."""
        return self.local / "package"

    def fingerprint(self, stage: str) -> Path:
        """Return the file that holds a stage's code hash and library versions."""
        return self.root / ".threatscope" / "code" / stage

    def parts_fingerprint(self, model: str, stage: str) -> Path:
        """Return the file that holds the hashes of the user's own code in a model's `train` or `evaluate` section."""
        return self.root / ".threatscope" / "code" / "models" / f"{model}.{stage}.parts.json"

    @property
    def part_links(self) -> Path:
        """The folder of links to the user's own code, through which DVC sees an edit."""
        return self.local / "part-links"

    def raw(self, dataset: str) -> Path:
        """Return the folder of a dataset's files as the user gave them."""
        return self.root / "data" / "raw" / dataset

    def ledger(self, dataset: str) -> Path:
        """Return the file that records each image's split."""
        return self.root / "data" / "raw" / f"{dataset}.splits.csv"

    def derived(self, dataset: str, step: str) -> Path:
        """Return an output of a dataset's stages, such as `split` for the tables or `original` for the pixels."""
        return self.root / "data" / "derived" / dataset / step

    def model(self, name: str) -> ModelFolders:
        """Return the output folders of a model of params.yaml."""
        return ModelFolders(name, self.root / "runs" / name, self.root / "models" / name, self.root / "reports" / name)

    def study(self, name: str) -> Path:
        """Return the folder of a study or a search."""
        return self.root / "studies" / name

    def trial(self, target: str) -> ModelFolders:
        """Return the output folders of one run of a study. `target` is STUDY/RUN."""
        study, _, run = target.partition("/")
        folder = self.study(study) / "runs" / run
        return ModelFolders(target, folder / "run", folder / "model", folder / "report")

    def trial_settings(self, target: str) -> Path:
        """Return the settings file of one run of a study. `target` is STUDY/RUN."""
        study, _, run = target.partition("/")
        return self.study(study) / "settings" / f"{run}.json"

    def trial_parts_fingerprint(self, target: str) -> Path:
        """Return the file that holds the hashes of the user's own code in one run of a study."""
        return self.trial_settings(target).with_suffix(".parts.json")

    def relative(self, path: Path) -> str:
        """Return a path relative to the root, with forward slashes, as messages and DVC's files give it."""
        return path.relative_to(self.root).as_posix()

    @property
    def commit(self) -> str | None:
        """The git commit that is checked out, or None before the first commit."""
        return os.environ.get(COMMIT_VARIABLE, self.git("rev-parse", "HEAD")) or None

    def git(self, *arguments: str) -> str | None:
        """Run git in the project. Return what it prints, or None if it fails, as it does before the first commit."""
        process = subprocess.run(["git", *arguments], cwd=self.main_root, capture_output=True, text=True, check=False)
        return process.stdout.strip() if process.returncode == 0 else None
