"""Makes `train.teacher` and `train.unlabelled` inputs of a training: found, checked early, and watched by DVC.

DVC has no optional dependencies, so every training depends on three files in `.threatscope/local/inputs/NAME/`. Each
is a placeholder unless its setting is given:

    teacher       a link to the teacher's manifest, which holds the hashes of its other files
    unlabelled    a link to the folder of images
    grouping      the dataset's settings that give those images their groups and units

They are no outputs of `prepare`, because DVC crashes on an output that holds a broken link.

A model whose teacher or parent is another model of the project must wait for it. That order is kept here too.
"""

import os
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import orjson

from threatscope.config.params import Params
from threatscope.config.paths import COMMIT_VARIABLE, ProjectPaths
from threatscope.config.training import Train, model_in_folder
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically
from threatscope.pipeline.dvc import stale_stages
from threatscope.pipeline.links import write_link
from threatscope.pipeline.pretrained_links import link_parent_model
from threatscope.runtime.bundle import MANIFEST

INPUTS_FOLDER = ".threatscope/local/inputs"  # dvc.yaml names it too.
TEACHER = "teacher"
PARENT = "parent model"


class WatchedFiles(NamedTuple):
    """The files through which DVC watches one training's teacher and unlabelled images."""

    teacher: Path
    unlabelled: Path
    grouping: Path

    @classmethod
    def of(cls, project: ProjectPaths, name: str) -> "WatchedFiles":
        """Return those of a model, or of a study's run, whose `name` is STUDY/RUN."""
        folder = project.root / INPUTS_FOLDER / name
        return cls(folder / "teacher", folder / "unlabelled", folder / "grouping")


def teacher_folder(project: ProjectPaths, settings: Train) -> Path | None:
    """Return the folder that `train.teacher` names, which may not exist. None if it is unset or names a version."""
    if not settings.teacher:
        return None
    if model_in_folder(settings.teacher):
        return project.root / settings.teacher
    folder = project.main_root / Path(settings.teacher).expanduser()
    return None if settings.registered_teacher and not (folder / MANIFEST).is_file() else folder


def unlabelled_folder(project: ProjectPaths, settings: Train) -> Path | None:
    """Return the folder that `train.unlabelled` names, which may not exist, or None if it is unset."""
    return project.main_root / Path(settings.unlabelled).expanduser() if settings.unlabelled else None


def source_models(params: Params, settings: Train, name: str | None = None) -> dict[str, str]:
    """Return the models of params.yaml that a training learns from, by their role: `teacher` or `parent model`.

    The model `name` may continue from its own last weights, and does not wait for those.
    """
    sources = {}
    if (teacher := model_in_folder(settings.teacher or "")) and teacher in params.models:
        sources[TEACHER] = teacher
    if (parent := model_in_folder(settings.weights or "")) and parent in params.models and parent != name:
        sources[PARENT] = parent
    return sources


def sources_in_pipeline(params: Params) -> dict[str, list[str]]:
    """Return for each model of params.yaml the models that it must wait for. A circle of them is refused."""
    sources = {name: list(source_models(params, model.train, name).values()) for name, model in params.models.items()}
    try:
        TopologicalSorter(sources).prepare()
    except CycleError as error:
        raise ThreatscopeError(
            "A model cannot wait for its own bundle, but train.teacher or train.weights has "
            f"{' teach '.join(error.args[1])}. Name a registered version instead, such as NAME@champion."
        ) from None
    return sources


def watch_inputs(project: ProjectPaths, params: Params, name: str, settings: Train) -> WatchedFiles:
    """Write the files that DVC watches for one training, and return them. What is missing gets a placeholder."""
    watched = WatchedFiles.of(project, name)
    teacher = teacher_folder(project, settings)
    _link(project, watched.teacher, teacher / MANIFEST if teacher else None)
    _link(project, watched.unlabelled, unlabelled_folder(project, settings))
    ingest = params.dataset(settings.dataset).ingest
    grouping = [ingest.group, ingest.unit, ingest.pattern] if settings.unlabelled else None
    write_atomically(watched.grouping, orjson.dumps(grouping))
    return watched


def watch_model(project: ProjectPaths, params: Params, name: str) -> None:
    """Write the files that DVC watches for a model. Its teacher or its parent may have been made since `prepare`."""
    settings = params.model(name).train
    watch_inputs(project, params, name, settings)
    if PARENT in source_models(params, settings, name):
        link_parent_model(project, name, settings)


def watch_all_inputs(project: ProjectPaths, params: Params) -> None:
    """Write the files that DVC watches for every model."""
    for name in params.models:
        watch_model(project, params, name)


def check_all_inputs(project: ProjectPaths, params: Params) -> None:
    """Refuse a wrong path, and models that teach each other. A teacher in this pipeline need not exist yet."""
    sources_in_pipeline(params)
    for name, model in params.models.items():
        settings = model.train
        if (settings.teacher or settings.unlabelled) and not is_watched(project):
            raise ThreatscopeError(
                f"{name} has a teacher or unlabelled images, which this dvc.yaml does not watch. "
                "Run `threatscope upgrade`."
            )
        check_unlabelled_folder(project, name, settings)
        if TEACHER not in source_models(params, settings):
            check_teacher_folder(project, name, settings)


def is_watched(project: ProjectPaths) -> bool:
    """Return whether the project's dvc.yaml depends on the watched files."""
    return INPUTS_FOLDER in (project.root / "dvc.yaml").read_text(encoding="utf-8", errors="replace")


def check_teacher_folder(project: ProjectPaths, name: str, settings: Train) -> None:
    """Refuse a `train.teacher` that is neither a version's name nor a bundle's folder."""
    folder = teacher_folder(project, settings)
    if folder and not (folder / MANIFEST).is_file():
        raise ThreatscopeError(
            f"{name}: train.teacher is {settings.teacher}, which holds no bundle. "
            "Give a bundle's folder, models/NAME, NAME@champion or NAME/VERSION."
        )


def check_unlabelled_folder(project: ProjectPaths, name: str, settings: Train) -> None:
    """Refuse a `train.unlabelled` that is no folder, or that would change whenever the pipeline runs."""
    folder = unlabelled_folder(project, settings)
    if folder is None:
        return
    problem = f"{name}: train.unlabelled is {settings.unlabelled}, which"
    if not folder.is_dir():
        raise ThreatscopeError(f"{problem} is no folder. Give a folder of images, or run `dvc pull` if DVC has it.")
    if project.derived(settings.dataset, "split").resolve().is_relative_to(folder.resolve()):
        raise ThreatscopeError(f"{problem} holds the pipeline's own outputs. Give the images a folder of their own.")


def require_current_sources(project: ProjectPaths, params: Params, name: str) -> None:
    """Refuse to train under DVC while a teacher or a parent model in the project is still to be trained or packaged.

    DVC cannot order them, because dvc.yaml cannot name a dependency that only some models have.
    """
    # A worker has only their bundles. The flow that sent it has brought those up to date.
    if "DVC_STAGE" not in os.environ or COMMIT_VARIABLE in os.environ:
        return
    for role, source in source_models(params, params.model(name).train, name).items():
        if any("@" in stage or stage.endswith(".dvc") for stage in stale_stages(project, f"package@{source}")):
            raise ThreatscopeError(
                f"{name}: its {role}, {source}, is not up to date. "
                f"Run `dvc repro package@{source}` first, and then `dvc repro`."
            )


def _link(project: ProjectPaths, link: Path, target: Path | None) -> None:
    if target is None or not target.exists():
        write_link(link, None)
    elif target.is_relative_to(project.root):  # A relative link still holds in a copy of the project.
        write_link(link, Path(os.path.relpath(target.resolve(), link.parent.resolve())))
    else:
        write_link(link, target)
