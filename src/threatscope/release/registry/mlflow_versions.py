"""Lists, creates and downloads versions in MLflow's model registry. There is one version for each bundle.

Call these functions inside `Store.translate_errors`.
"""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import mlflow
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList

from threatscope.release.registry.model_card import fit_description
from threatscope.release.registry.names import CHALLENGER, REFERENCE, Version
from threatscope.release.registry.store import Store, already_exists, is_missing
from threatscope.release.version_files import BUNDLE, PROVENANCE, short_hash

# What a version's page shows of the record. These tags are never read as facts.
VERDICT_TAGS = ("service", "verdict", "verdict_by", "verdict_at", "verdict_why")
UNJUDGED = {"service": "never in service", "verdict": "not judged"}
# threatscope itself is left out: no index has it, and an installer would take a stranger's package of that name.
_REQUIRED = ("mlflow", "openvino", "torch", "torchvision", "ultralytics-opencv-headless")
_PYFUNC_FILE = Path(__file__).parent / "templates" / "pyfunc.py"  # MLflow stores a copy with each version.
_MAP50_DECIMALS = 6  # Versions whose validation mAP50 agrees to this many decimals are equals.

Item = TypeVar("Item")


def model_names(store: Store) -> set[str]:
    """Return the names of the store's registered models, without those that no model of ours can have."""
    models: list[RegisteredModel] = _all_pages(store.client.search_registered_models)
    return {model.name for model in models if REFERENCE.fullmatch(model.name)}


def list_mlflow_versions(store: Store, name: str) -> list[ModelVersion]:
    """Return a model's versions as MLflow's own objects, by number."""
    versions: list[ModelVersion] = _all_pages(partial(store.client.search_model_versions, f"name = '{name}'"))
    return sorted(versions, key=lambda version: int(version.version))


def list_versions(store: Store, name: str) -> list[Version]:
    """Return a model's versions, by number."""
    return [to_version(version) for version in list_mlflow_versions(store, name)]


def to_version(mlflow_version: ModelVersion) -> Version:
    """Convert MLflow's object to ours, without the tags that only mirror the record."""
    tags = {key: value for key, value in mlflow_version.tags.items() if key not in VERDICT_TAGS}
    return Version(mlflow_version.name, int(mlflow_version.version), tags, mlflow_version.run_id)


def find_by_bundle(store: Store, name: str, sha256: str | None) -> Version | None:
    """Return the model's first version whose bundle has this hash, or None."""
    if not sha256:
        return None
    return next((version for version in list_versions(store, name) if version.sha256 == sha256), None)


def registered_model(store: Store, name: str) -> RegisteredModel | None:
    """Return MLflow's registered model of this name, or None if there is none."""
    try:
        return store.client.get_registered_model(name)
    except MlflowException as error:
        if is_missing(error):
            return None
        raise


def aliases(store: Store, name: str) -> dict[str, int]:
    """Return the version under each of MLflow's aliases. Its `champion` only mirrors the record: anyone can move it."""
    model = registered_model(store, name)
    return {alias: int(number) for alias, number in model.aliases.items()} if model else {}


def download(store: Store, version: Version, part: str, folder: Path) -> None:
    """Download the BUNDLE or the PROVENANCE of a version of this store, to a subfolder of that name."""
    # For a version that the UI has copied from another model, this is where the original's files are.
    source = store.client.get_model_version_download_uri(version.name, str(version.number))
    mlflow.artifacts.download_artifacts(f"{source}/artifacts/{part}", dst_path=str(folder), tracking_uri=store.uri)


def create_version(store: Store, version: Version, run_id: str, files: Path) -> Version:
    """Register the folders BUNDLE and PROVENANCE of `files` as artifacts of a run, and return the new version.

    It gets the name and the tags of `version`; and its number too, unless the store is past that number.
    """
    client = store.client
    source = _upload_model(store, run_id, files, artifact_path=f"model-{short_hash(version.sha256)}")
    try:
        client.create_registered_model(version.name)
    except MlflowException as error:
        if not already_exists(error):
            raise
    _skip_numbers_before(store, version, source, run_id)
    card = (files / PROVENANCE / "card.md").read_text(encoding="utf-8")
    tags = {**version.tags, **UNJUDGED}
    created = to_version(
        client.create_model_version(version.name, source, run_id, tags=tags, description=fit_description(card))
    )
    client.update_run(run_id, name=str(created))
    return created


def set_tags(store: Store, name: str, number: int, present: Mapping[str, str], wanted: Mapping[str, str]) -> None:
    """Set those of the `wanted` tags of a version that differ from the `present` ones."""
    for key, value in wanted.items():
        if present.get(key) != value:
            store.client.set_model_version_tag(name, str(number), key, value)


def update_challenger(store: Store, name: str, validation_sha256: str) -> Version:
    """Put the alias `challenger` on the version with the best validation mAP50, and return that version.

    Only versions that were scored on the validation set with this hash compete. Of equals, the newest wins.
    """
    comparable = [
        version for version in list_versions(store, name) if version.tags.get("validation_sha256") == validation_sha256
    ]
    best = max(
        comparable, key=lambda version: (round(float(version.tags["val_map50"]), _MAP50_DECIMALS), version.number)
    )
    if aliases(store, name).get(CHALLENGER) != best.number:
        store.client.set_registered_model_alias(name, CHALLENGER, str(best.number))
    return best


def _upload_model(store: Store, run_id: str, files: Path, artifact_path: str) -> str:
    """Upload a version's files to a run, as a model that `mlflow.pyfunc` can load. Returns the model's address."""
    with tempfile.TemporaryDirectory() as scratch:
        model_folder = f"{scratch}/model"
        mlflow.pyfunc.save_model(
            model_folder,
            python_model=str(_PYFUNC_FILE),
            # As addresses, because MLflow would decode a percent sign in a plain path.
            artifacts={part: (files / part).resolve().as_uri() for part in (BUNDLE, PROVENANCE)},
            pip_requirements=[_pinned(package) for package in _REQUIRED],
        )
        store.client.log_artifacts(run_id, model_folder, artifact_path)
    return f"{store.client.get_run(run_id).info.artifact_uri}/{artifact_path}"


def _pinned(package: str) -> str:
    """Return a requirement for the installed release of a package, without a build's suffix such as `+cpu`."""
    release = metadata.version(package).partition("+")[0]
    return f"{package}=={release}"


def _skip_numbers_before(store: Store, version: Version, source: str, run_id: str) -> None:
    """MLflow chooses the numbers, and never gives one twice. So a number is skipped by making it and deleting it."""
    last_number = max((existing.number for existing in list_versions(store, version.name)), default=0)
    while last_number < version.number - 1:
        last_number = int(store.client.create_model_version(version.name, source, run_id).version)
        store.client.delete_model_version(version.name, str(last_number))


def _all_pages(search: Callable[..., PagedList[Item]]) -> list[Item]:
    """Return all the results of one of MLflow's searches, which gives them a page at a time."""
    page = search()
    items = list(page)
    while page.token:
        page = search(page_token=page.token)
        items += page
    return items
