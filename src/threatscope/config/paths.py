"""Where things lie in a project. dvc.yaml names the same paths."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from threatscope.core.errors import UsageError
from threatscope.core.files import read_json

COMMIT_VARIABLE = "THREATSCOPE_COMMIT"


@dataclass(frozen=True)
class ModelFolders:
    name: str
    run: Path
    bundle: Path
    report: Path


@dataclass(frozen=True)
class ProjectPaths:
    root: Path

    @classmethod
    def containing(cls, folder: Path) -> "ProjectPaths | None":
        folders = (folder.absolute(), *folder.absolute().parents)
        return next((cls(own) for own in folders if (own / "params.yaml").is_file() and (own / ".dvc").is_dir()), None)

    @classmethod
    def current(cls) -> "ProjectPaths":
        if (project := cls.containing(Path.cwd())) is None:
            raise UsageError(f"{Path.cwd()} is not in a project. Go to one, or make one with `threatscope init`.")
        return project

    @property
    def main_root(self) -> Path:
        """The root, or the project that `dvc exp` copied it from. The store and checkpoints outlive the copy."""
        parent = Path(os.environ.get("DVC_ROOT", self.root))
        return parent if self.root.is_relative_to(parent / ".dvc") else self.root

    @property
    def params(self) -> Path:
        return self.root / "params.yaml"

    @property
    def database(self) -> Path:
        """MLflow's, unless the project is given another store."""
        return self.main_root / "mlflow.db"

    @property
    def local(self) -> Path:
        """What only this machine needs. Git ignores it."""
        return self.root / ".threatscope" / "local"

    @property
    def releases(self) -> Path:
        """Each model's record, which git holds, and its champions' files, which DVC holds."""
        return self.main_root / "releases"

    @property
    def machine_releases(self) -> Path:
        """This machine's own copy of `releases`. It lies in git's folder, which no checkout or `git clean` touches."""
        git_folder, prefix = self.main_root / ".git", ""
        if not git_folder.is_dir():  # A worktree, a folder of a larger repository, or no repository at all.
            found = shutil.which("git") and self.git("rev-parse", "--git-common-dir", "--show-prefix")
            if not found:
                return ProjectPaths(self.main_root).local / "releases"
            common_folder, _, prefix = found.partition("\n")
            git_folder = self.main_root / common_folder
        return git_folder / "threatscope" / prefix / "releases"

    @property
    def checkpoints(self) -> Path:
        return ProjectPaths(self.main_root).local / "checkpoints"

    @property
    def parent_models(self) -> Path:
        """Registered versions that a training starts from, as NAME/VERSION."""
        return self.local / "donors"

    def drop_checkpoint(self, folders: ModelFolders) -> None:
        """Only once DVC has recorded the training: until then, DVC would delete its outputs and start again."""
        name = read_json(folders.run / "run.json")["tags"]["checkpoint"]
        if name.isalnum():
            shutil.rmtree(self.checkpoints / name, ignore_errors=True)

    @property
    def package_link(self) -> Path:
        """A link to the installed package. Job archives are filled from it, and release 0.1.0's dvc.yaml watches it."""
        return self.local / "package"

    def fingerprint(self, stage: str) -> Path:
        return self.root / ".threatscope" / "code" / stage

    def raw(self, dataset: str) -> Path:
        return self.root / "data" / "raw" / dataset

    def ledger(self, dataset: str) -> Path:
        return self.root / "data" / "raw" / f"{dataset}.splits.csv"

    def derived(self, dataset: str, step: str) -> Path:
        return self.root / "data" / "derived" / dataset / step

    def model(self, name: str) -> ModelFolders:
        return ModelFolders(name, *(self.root / kind / name for kind in ("runs", "models", "reports")))

    def study(self, name: str) -> Path:
        return self.root / "studies" / name

    def trial(self, target: str) -> ModelFolders:
        """`target` is STUDY/RUN."""
        study, _, run = target.partition("/")
        return ModelFolders(target, *(self.study(study) / "runs" / run / kind for kind in ("run", "model", "report")))

    def trial_settings(self, target: str) -> Path:
        study, _, run = target.partition("/")
        return self.study(study) / "settings" / f"{run}.json"

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    @property
    def commit(self) -> str | None:
        """A worker's copy has no git, so it is told."""
        return os.environ.get(COMMIT_VARIABLE, self.git("rev-parse", "HEAD")) or None

    def git(self, *arguments: str) -> str | None:
        """What git prints, or None if it fails, as it does before the first commit."""
        done = subprocess.run(["git", *arguments], cwd=self.main_root, capture_output=True, text=True, check=False)
        return done.stdout.strip() if done.returncode == 0 else None
