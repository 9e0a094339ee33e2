"""What a worker needs for one stage, taken from the working folder as it is, committed or not."""

import hashlib
import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.dvc import ignore_stage_outputs, repository, stage_at
from threatscope.runtime.bundle import MANIFEST

CODE = ".threatscope/local/code"


@dataclass(frozen=True)
class Parcel:
    stage: str
    job: str  # A hash of the stage's inputs. It names the parcel, its checkpoints and its result in the bucket.
    data: list[str]  # These go through DVC's remote.
    files: dict[str, Path]  # These go in the zip: settings, donor weights and the very code that is installed here.

    @classmethod
    def of(cls, project: ProjectPaths, address: str) -> "Parcel":
        with repository(project) as repo:
            stage = stage_at(repo, project, address)
            inputs = [stage.cmd, *((dep.def_path, dep.get_hash().value) for dep in stage.deps)]
            cached = [Path(out.fs_path) for out in repo.index.outs if out.use_cache]
            needed, pipeline = [Path(dep.fs_path) for dep in stage.deps], Path(stage.path)
        data = [out for out in cached if any(path.is_relative_to(out) for path in needed)]
        plain = [path for path in needed if not any(map(path.is_relative_to, data))]
        plain += [donor for path in plain for donor in _donor_files(project, path)]
        plain += [own for file in (project.root / "dvc.yaml", pipeline) for own in (file, file.with_suffix(".lock"))]
        plain += [project.params, project.root / ".dvcignore", project.root / ".dvc" / "config"]
        plain += [Path(f"{out}.dvc") for out in data]
        package = (project.local / "package").resolve()
        code = {
            f"{CODE}/threatscope/{path.relative_to(package).as_posix()}": path
            for path in package.rglob("*")
            if path.suffix in (".py", ".html", ".md") and "template" not in path.relative_to(package).parts
        }
        files = {project.relative(path): path for path in plain if path.is_file()} | code
        return cls(
            address, hashlib.sha256(repr(inputs).encode()).hexdigest()[:32], list(map(project.relative, data)), files
        )

    def zipped(self) -> bytes:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", strict_timestamps=False) as archive:
            for name, path in sorted(self.files.items()):
                archive.write(path, name)
        return content.getvalue()


def _donor_files(project: ProjectPaths, dependency: Path) -> list[Path]:
    """What a link to donor weights points to, with the rest of its bundle and the record of what it has seen."""
    root, target = project.root.resolve(), dependency.resolve()
    if not target.is_relative_to(root):
        raise ThreatscopeError(f"{target} lies outside the project, so it cannot go to a worker. Move it inside.")
    donor = project.root / target.relative_to(root)
    if not (donor.parent / MANIFEST).is_file():
        return [donor]
    return [*donor.parent.iterdir(), project.model(donor.parent.name).run / "seen.parquet"]


def lock_entry(project: ProjectPaths, address: str) -> dict[str, Any]:
    from dvc.stage.serialize import to_single_stage_lockfile

    with repository(project) as repo:
        return to_single_stage_lockfile(stage_at(repo, project, address))


def enter_in_lock(project: ProjectPaths, address: str, entry: dict[str, Any]) -> None:
    """As if the stage had run here. DVC's run cache would do this too, but on a miss it would train here."""
    from dvc.utils.serialize import modify_yaml

    with repository(project) as repo:
        stage = stage_at(repo, project, address)
        with modify_yaml(Path(stage.path).with_suffix(".lock")) as lock:
            lock.setdefault("schema", "2.0")
            lock.setdefault("stages", {})[stage.name] = entry
        ignore_stage_outputs(stage)
