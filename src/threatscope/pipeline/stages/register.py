"""The `register` stage puts each model's run, report and bundle into MLflow.

It needs only the project's files, so it can fill any store.
"""

import hashlib
import logging
import shutil
import tempfile
from pathlib import Path

from threatscope.config.params import Params
from threatscope.config.paths import ModelFolders, ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, write_json
from threatscope.core.pretrained_source import PRETRAINED_TAGS
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.summary import describe_dataset
from threatscope.pipeline.dvc import stale_stages
from threatscope.pipeline.pretrained_links import link_pretrained_weights
from threatscope.pipeline.teaching_inputs import TEACHER, source_models, watch_all_inputs
from threatscope.pipeline.user_parts import project_files_of
from threatscope.release.audit_log.record import Record
from threatscope.release.lineage.git_state import commit_matches
from threatscope.release.lineage.parent_models import PARENT_TAGS, PARENT_WEIGHTS_TAG
from threatscope.release.lineage.teachers import TEACHER_SHA256_TAG, TEACHING_TAGS
from threatscope.release.lineage.training_data import describe_training_data
from threatscope.release.registry.champion_alias import ChampionAlias
from threatscope.release.registry.mlflow_versions import (
    create_version,
    find_by_bundle,
    list_versions,
    set_tags,
    update_challenger,
)
from threatscope.release.registry.model_card import model_card
from threatscope.release.registry.names import CHALLENGER, Version
from threatscope.release.registry.runs import RunRecord, find_run, sync_run, with_test_figures
from threatscope.release.registry.store import Store
from threatscope.release.registry.store_identity import write_store_identity
from threatscope.release.version_files import BUNDLE, PROVENANCE, TEACHING_FILE, USER_CODE
from threatscope.runtime.bundle import WEIGHTS, Bundle
from threatscope.runtime.record.entries import Entry

logger = logging.getLogger(__name__)

SETTINGS = (Params,)


def run(project: ProjectPaths, params: Params, _target: str) -> None:
    """Register every model of params.yaml, and record which store has been filled."""
    for name in params.models:
        _refuse_former_sources(project, params, name)
    for name in params.models:
        _register(Record(project, params.tracking, name), params)
    store = Store(project, params.tracking)
    with store.translate_errors():
        write_store_identity(project, store.uri, store.identity())


def register_in_new_store(record: Record, params: Params) -> None:
    """Give a fresh clone's own store the model that `dvc pull` has brought, if that is up to date."""
    project = record.project
    name = record.name
    if record.versions.is_shared or CHALLENGER in record.versions.aliases():
        return
    if (project.model(name).report / "metrics.json").is_file():
        link_pretrained_weights(project, {key: model.train for key, model in params.models.items()})
        watch_all_inputs(project, params)
        # `prepare`, which has no @ in its name, is stale in every fresh clone.
        if not any("@" in stage for stage in stale_stages(project, f"evaluate@{name}")):
            _register(record, params)


def log_run(
    store: Store, folders: ModelFolders, tags: dict[str, str] | None = None, run: RunRecord | None = None
) -> str:
    """Log a finished run, by default the training's own, with its test figures and report. Returns its id."""
    run = with_test_figures(run or _training_run(folders), read_json(folders.report / "metrics.json"))
    run = run.model_copy(update={"tags": run.tags | (tags or {})})
    run_id = sync_run(store, run, read_json(folders.run / "history.json"), "FINISHED")
    page = folders.report / ("report.html" if store.settings.pixels else "report-without-pixels.html")
    store.client.log_text(run_id, page.read_text(encoding="utf-8"), "report.html")
    store.client.log_artifact(run_id, str(folders.report / "metrics.json"))
    return run_id


def _refuse_former_sources(project: ProjectPaths, params: Params, name: str) -> None:
    """Refuse a model whose teacher or parent DVC made again after it had found that model's training up to date."""
    settings = params.models[name].train
    tags = _training_run(project.model(name)).tags
    for role, source in source_models(params, settings, name).items():
        if role == TEACHER:
            is_current = tags.get(TEACHER_SHA256_TAG) == Bundle.load(project.root / str(settings.teacher)).sha256
        else:
            parent = Bundle.load(project.root / str(settings.weights).removesuffix(WEIGHTS))
            is_current = tags.get(PARENT_WEIGHTS_TAG) == parent.manifest.files[WEIGHTS]
        if not is_current:
            raise ThreatscopeError(
                f"{name}: its {role}, {source}, has changed since it was trained. Run `dvc repro` again."
            )


def _training_run(folders: ModelFolders) -> RunRecord:
    return RunRecord.parse(read_json(folders.run / "run.json"), folders.run)


def _version_tags(folders: ModelFolders, bundle: Bundle, training: RunRecord, dataset: str) -> dict[str, str]:
    tags = {key: str(value) for key, value in read_json(folders.bundle / "validation.json").items()}
    copied = ("data_sha256", "synthetic_data", "trained_on", *PARENT_TAGS, *PRETRAINED_TAGS, *TEACHING_TAGS)
    tags |= {key: training.tags[key] for key in copied if key in training.tags}
    return tags | {
        "registered_as": folders.name,  # MLflow's UI can copy a version to another model.
        "dataset": dataset,
        "commit": training.tags.get("mlflow.source.git.commit", "none"),
        "bundle_sha256": bundle.sha256,
    }


def _register(record: Record, params: Params) -> None:
    """Make the model's bundle a version, unless it is one already, and choose the challenger again."""
    store = record.versions.store
    name = record.name
    folders = record.project.model(name)
    bundle = Bundle.load(folders.bundle)
    training = _training_run(folders)
    tags = _version_tags(folders, bundle, training, params.models[name].train.dataset)
    with store.translate_errors():
        run_id = log_run(store, folders, run=_run_of_bundle(store, name, training, bundle.sha256))
        entries = record.sync(runs={bundle.sha256: run_id})
        if version := find_by_bundle(store, name, bundle.sha256):
            # Its files stay as they were first registered, and so does the commit that goes with them.
            set_tags(store, name, version.number, version.tags, tags | {"commit": version.tags.get("commit", "none")})
        else:
            with tempfile.TemporaryDirectory() as scratch:
                _gather_files(record.project, params, name, bundle, Path(scratch))
                wanted = Version(name, _number_for(bundle.sha256, entries), tags)
                version = create_version(store, wanted, run_id, Path(scratch))
            if any(entry.bundle_sha256 == bundle.sha256 for entry in entries):
                ChampionAlias(store, name).update(entries)  # It was judged before this store knew it.
        best = update_challenger(store, name, tags["validation_sha256"])
    if best.number == version.number:
        logger.info(f"{version} is the challenger")
    else:
        logger.info(f"{version} is registered; {best} scores higher on validation data, and stays the challenger")


def _run_of_bundle(store: Store, name: str, training: RunRecord, sha256: str) -> RunRecord:
    """Return the run that a bundle belongs to.

    A training's run goes to its first bundle. A later bundle, as for a new budget, gets a copy of the run.
    """
    run = find_run(store, training.id)
    if run is None:
        return training
    bundles_of_run = {version.sha256 for version in list_versions(store, name) if version.run_id == run.info.run_id}
    if bundles_of_run <= {sha256}:
        return training
    return training.model_copy(update={"id": hashlib.sha256(f"{training.id} {sha256}".encode()).hexdigest()[:32]})


def _number_for(sha256: str, entries: list[Entry]) -> int:
    """Return the bundle's version number in the audit log, or else the next number that the log has not used."""
    numbers = {entry.bundle_sha256: entry.version or 0 for entry in entries}
    return numbers.get(sha256) or max((entry.version or 0 for entry in entries), default=0) + 1


def _gather_files(project: ProjectPaths, params: Params, name: str, bundle: Bundle, folder: Path) -> None:
    """Put the bundle into `folder`, with its model card and the files that are needed to make it again."""
    folders = project.model(name)
    settings = params.models[name].train
    shutil.copytree(folders.bundle, folder / BUNDLE)
    provenance = folder / PROVENANCE
    provenance.mkdir()
    # The commit at training time predates these, so the version keeps its own.
    project_files = [
        project.params,
        project.root / "dvc.lock",
        project.root / "dvc.yaml",
        project.raw(f"{settings.dataset}.dvc"),
        project.ledger(settings.dataset),
    ]
    for path in [*filter(Path.is_file, project_files), folders.run / "seen.parquet", folders.report / "metrics.json"]:
        shutil.copyfile(path, provenance / path.name)
    for file in project_files_of(params.models[name]):
        (provenance / USER_CODE / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(project.root / file, provenance / USER_CODE / file)
    training = _training_run(folders)
    if teaching := {key: training.tags[key] for key in TEACHING_TAGS if key in training.tags}:
        write_json(provenance / TEACHING_FILE, teaching)
    card = model_card(
        training,
        bundle,
        read_json(folders.report / "metrics.json"),
        trained_on=training.tags.get("trained_on") or describe_training_data(settings.model_dump()),
        dataset=describe_dataset(Dataset.load(project.derived(settings.dataset, "split"))),
        terms=params.datasets[settings.dataset].terms,
        commit_matches=commit_matches(project, training.tags.get("mlflow.source.git.commit"), name, provenance),
    )
    (provenance / "card.md").write_text(card, encoding="utf-8")
