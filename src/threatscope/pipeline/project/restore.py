"""Makes a project that holds exactly what one registered version was made from."""

import logging
import shutil
from contextlib import suppress
from datetime import date
from pathlib import Path

from threatscope.config.params import dump_yaml, keep_only_models, read_editable_yaml
from threatscope.config.paths import ProjectPaths
from threatscope.core.draft_folder import move_into_place, scratch_beside
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.core.files import require_empty_folder
from threatscope.pipeline.dvc import ignore_stage_outputs, recorded_outputs, repository
from threatscope.pipeline.project.create import copy_template
from threatscope.release.audit_log.record import Record
from threatscope.release.audit_page import audit_page
from threatscope.release.lineage.parent_models import find_parent, save_parent_weights
from threatscope.release.registry.names import Version
from threatscope.release.version_files import PROVENANCE, copy_version
from threatscope.runtime.bundle import Bundle

logger = logging.getLogger(__name__)

DONOR = "donor"


def restore(record: Record, version: Version, folder: Path) -> ProjectPaths:
    """The data comes from the cache of the record's project, or else from that project's remotes."""
    require_empty_folder(folder)
    folder = folder.resolve()  # DVC takes `..` out of the paths that it reports.
    with scratch_beside(folder) as scratch:
        provenance = _fetch_files(record, version, Path(scratch))
        draft, dataset = copy_template(Path(scratch) / "project"), version.tags["dataset"]
        draft.raw(dataset).parent.mkdir(parents=True)
        for path in (draft.params, draft.root / "dvc.yaml", draft.root / "dvc.lock", draft.raw(f"{dataset}.dvc")):
            if not (provenance / path.name).is_file():
                raise ThreatscopeError(f"{version} was registered without {path.name}, so its data is not known.")
            shutil.copyfile(provenance / path.name, path)
        shutil.copyfile(provenance / draft.ledger(dataset).name, draft.ledger(dataset))
        shutil.copyfile(provenance / "card.md", draft.root / "card.md")
        page = audit_page(str(version), Path(scratch), record.entries(with_store=False), date.today().isoformat())
        (draft.root / "verdict.html").write_text(page, encoding="utf-8")
        keep_only_models(params := read_editable_yaml(draft.params), [version.name])
        if "donor" in version.tags:  # The alias that named it has moved on, and the store stays here.
            params["models"][version.name]["train"]["weights"] = DONOR
            if donor := find_parent(record.versions, version):
                save_parent_weights(*donor, draft.root / DONOR)
            else:
                logger.info(
                    f"This store lacks the version that {version} started from. To retrain, put its bundle in {DONOR}/."
                )
        draft.params.write_bytes(dump_yaml(params))
        _fetch_outputs(record.project, draft, version)
        if Bundle.load(draft.model(version.name).bundle).sha256 != version.tags["bundle_sha256"]:
            raise ThreatscopeError(f"The dvc.lock of {version} describes another bundle: its stages ran outside DVC.")
        move_into_place(draft.root, folder)
    return ProjectPaths(folder)


def _fetch_files(record: Record, version: Version, folder: Path) -> Path:
    """Copy the version's bundle and provenance into `folder`, and return the latter."""
    files = record.versions.files(version)
    copy_version(files, folder)
    return folder / PROVENANCE


def _fetch_outputs(source: ProjectPaths, project: ProjectPaths, version: Version) -> None:
    """A DVC cache has the layout of a remote, so the source's is tried as the first."""
    from dvc.exceptions import CheckoutError, DvcException

    with repository(source) as repo:
        found = {"source-cache": {"url": repo.cache.local_cache_dir}, **repo.config["remote"]}
    remotes = {name: own | {"verify": True} for name, own in found.items()}  # Each file against its hash.
    targets = [str(project.root / path) for path in recorded_outputs(project)]
    with repository(project, config={"remote": remotes}) as repo:
        for stage in repo.index.stages:
            ignore_stage_outputs(stage)
        for name in remotes:
            with suppress(CheckoutError):
                with suppress(DvcException):  # The next remote may have what this one lacks.
                    repo.fetch(targets, remote=name)
                repo.checkout(targets, force=True)
                return
    raise ThreatscopeError(
        f"The data of {version} is not all in this project's cache or its remotes ({format_list(list(remotes)[1:])}). "
        "Check the credentials, and run `dvc push` where it was trained."
    )
