"""Restores a version: makes a new project that holds exactly what one registered version was made from."""

import logging
import shutil
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from threatscope.config.params import dump_yaml, keep_only_models, read_editable_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.core.draft_folder import move_into_place, scratch_beside
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.core.files import require_empty_folder
from threatscope.pipeline.dvc import ignore_stage_outputs, recorded_outputs, repository
from threatscope.pipeline.project.create import copy_template
from threatscope.release.audit_log.record import Record
from threatscope.release.audit_page import audit_page
from threatscope.release.lineage.parent_models import PARENT_TAG, find_parent, save_parent_weights
from threatscope.release.lineage.teachers import TEACHER_TAG, UNLABELLED_TAG, find_teacher, save_teacher
from threatscope.release.registry.names import Version
from threatscope.release.version_files import PROVENANCE, USER_CODE, copy_version
from threatscope.runtime.bundle import Bundle

logger = logging.getLogger(__name__)

PARENT_FOLDER = "donor"  # In the restored project: the bundle of the version that the training started from.
TEACHER_FOLDER = "teacher"


def restore(record: Record, version: Version, folder: Path) -> ProjectPaths:
    """Make a project in a new or empty folder, with the data, settings and bundle of `version`, and return it.

    The data comes from the DVC cache of the record's project, or else from that project's remotes.
    """
    require_empty_folder(folder)
    folder = folder.resolve()  # DVC takes `..` out of the paths that it reports.
    with scratch_beside(folder) as scratch:
        copy_version(record.versions.files(version), scratch)
        draft = copy_template(scratch / "project")
        _copy_provenance(version, scratch / PROVENANCE, draft)
        page = audit_page(str(version), scratch, record.entries(with_store=False), date.today().isoformat())
        (draft.root / "verdict.html").write_text(page, encoding="utf-8")

        params = read_editable_yaml(draft.params)
        keep_only_models(params, [version.name])
        if PARENT_TAG in version.tags:  # The alias that named the parent has moved on, and the store stays behind.
            params["models"][version.name]["train"]["weights"] = PARENT_FOLDER
            _copy_parent_model(record, version, draft)
        if TEACHER_TAG in version.tags:
            params["models"][version.name]["train"]["teacher"] = TEACHER_FOLDER
            _copy_teacher(record, version, draft)
        if UNLABELLED_TAG in version.tags:
            logger.warning(
                f"{version} also learnt from the images in {version.tags[UNLABELLED_TAG]}, which no version keeps. "
                "To retrain, give train.unlabelled that folder."
            )
        draft.params.write_bytes(dump_yaml(params))

        _fetch_outputs(record.project, draft, version)
        if Bundle.load(draft.model(version.name).bundle).sha256 != version.tags["bundle_sha256"]:
            raise ThreatscopeError(f"The dvc.lock of {version} describes another bundle: its stages ran outside DVC.")
        move_into_place(draft.root, folder)
    return ProjectPaths(folder)


def _copy_provenance(version: Version, provenance: Path, draft: ProjectPaths) -> None:
    """Copy the project's files that were registered with the version to their places in `draft`."""
    dataset = version.tags["dataset"]
    if (provenance / USER_CODE).is_dir():
        shutil.copytree(provenance / USER_CODE, draft.root, dirs_exist_ok=True)
    draft.raw(dataset).parent.mkdir(parents=True)
    for path in (draft.params, draft.root / "dvc.yaml", draft.root / "dvc.lock", draft.raw(f"{dataset}.dvc")):
        if not (provenance / path.name).is_file():
            raise ThreatscopeError(f"{version} was registered without {path.name}, so its data is not known.")
        shutil.copyfile(provenance / path.name, path)
    for path in (draft.ledger(dataset), draft.root / "card.md"):
        shutil.copyfile(provenance / path.name, path)


def _copy_parent_model(record: Record, version: Version, draft: ProjectPaths) -> None:
    parent = find_parent(record.versions, version)
    if parent is None:
        logger.warning(
            f"This store lacks the version that {version} started from. To retrain, put its bundle in {PARENT_FOLDER}/."
        )
        return
    save_parent_weights(parent.versions, parent.version, draft.root / PARENT_FOLDER)


def _copy_teacher(record: Record, version: Version, draft: ProjectPaths) -> None:
    teacher = find_teacher(record.versions, version)
    if teacher is None:
        logger.warning(f"This store lacks the teacher of {version}. To retrain, put its bundle in {TEACHER_FOLDER}/.")
        return
    save_teacher(teacher.versions, teacher.version, draft.root / TEACHER_FOLDER)


def _fetch_outputs(source: ProjectPaths, draft: ProjectPaths, version: Version) -> None:
    """Check out all that the draft's dvc.lock and .dvc files name, from the cache and the remotes of `source`."""
    with repository(source) as repo:
        source_remotes = dict(repo.config["remote"])
        # A DVC cache has the layout of a remote, so the source's is tried as the first.
        remotes = {"source-cache": {"url": repo.cache.local_cache_dir}, **source_remotes}
    verified_remotes = {name: config | {"verify": True} for name, config in remotes.items()}  # Each file by its hash.
    outputs = [draft.root / path for path in recorded_outputs(draft)]
    # A report holds a timing, so a rerun of `evaluate` before a push replaces it, though nothing else has changed.
    reports = [path for path in outputs if path.parent == draft.model(version.name).report and path.suffix == ".html"]
    with repository(draft, config={"remote": verified_remotes}) as repo:
        for stage in repo.index.stages:
            ignore_stage_outputs(stage)
        if not _check_out(repo, [path for path in outputs if path not in reports], remotes):
            raise ThreatscopeError(
                f"The data of {version} is not all in this project's cache or its remotes "
                f"({format_list(source_remotes)}). Check the credentials, and run `dvc push` where it was trained."
            )
        if reports and not _check_out(repo, reports, remotes):
            logger.warning(
                f"The HTML report of {version} is not in this project's cache or its remotes. "
                "Its figures are in metrics.json, and the `evaluate` stage writes it again."
            )


def _check_out(repo: Any, outputs: list[Path], remotes: Iterable[str]) -> bool:
    """Fetch `outputs` from one remote after another, and return whether all of them could be checked out."""
    from dvc.exceptions import CheckoutError, DvcException

    targets = [str(path) for path in outputs]
    for name in remotes:
        with suppress(DvcException):  # The next remote may have what this one lacks.
            repo.fetch(targets, remote=name)
        with suppress(CheckoutError):
            repo.checkout(targets, force=True)
            return True
    return False
