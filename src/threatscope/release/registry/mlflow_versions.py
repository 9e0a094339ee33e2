"""Registered versions: one for each bundle, with what it takes to judge and rebuild it."""

import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import mlflow
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from threatscope.release.registry.model_card import as_description
from threatscope.release.registry.names import CHALLENGER, Version
from threatscope.release.registry.store import Store, is_missing
from threatscope.release.version_files import BUNDLE, PROVENANCE

# What a version's page shows of the record. These tags are never read as facts.
VERDICT_TAGS = ("service", "verdict", "verdict_by", "verdict_at", "verdict_why")
UNJUDGED = {"service": "never in service", "verdict": "not judged"}
# threatscope itself is left out: no index has it, and an installer would take a stranger's package of that name.
_REQUIRED = ("mlflow", "openvino", "torch", "torchvision", "ultralytics-opencv-headless")


def stored_versions(store: Store, name: str) -> list[ModelVersion]:
    """A model's versions as MLflow gives them, by number."""
    found: list[ModelVersion] = []
    token = None
    while True:
        page = store.client.search_model_versions(f"name = '{name}'", page_token=token)
        found += page
        if not (token := page.token):
            return sorted(found, key=lambda version: int(version.version))


def list_versions(store: Store, name: str) -> list[Version]:
    return list(map(version_of, stored_versions(store, name)))


def version_of(stored: ModelVersion) -> Version:
    tags = {key: value for key, value in stored.tags.items() if key not in VERDICT_TAGS}
    return Version(stored.name, int(stored.version), tags, stored.run_id)


def find_by_bundle(store: Store, name: str, sha256: str | None) -> Version | None:
    return next((version for version in list_versions(store, name) if sha256 and version.sha256 == sha256), None)


def registered_model(store: Store, name: str) -> RegisteredModel | None:
    try:
        return store.client.get_registered_model(name)
    except MlflowException as error:
        if is_missing(error):
            return None
        raise


def aliases(store: Store, name: str) -> dict[str, int]:
    """MLflow's aliases. Its `champion` only mirrors the record, and anyone with an account can move it."""
    model = registered_model(store, name)
    return {alias: int(number) for alias, number in model.aliases.items()} if model else {}


def download(store: Store, version: Version, part: str, folder: Path) -> None:
    """Download the BUNDLE or the PROVENANCE of a version of this store, to a subfolder of that name."""
    # For a version that the UI has copied from another model, this is where the original's files are.
    source = store.client.get_model_version_download_uri(version.name, str(version.number))
    mlflow.artifacts.download_artifacts(f"{source}/artifacts/{part}", dst_path=str(folder), tracking_uri=store.uri)


def create_version(store: Store, version: Version, run_id: str, files: Path) -> Version:
    """Register the folders BUNDLE and PROVENANCE of `files`, under `version.number` unless the store is past it."""
    client, name, place = store.client, version.name, f"model-{str(version.sha256)[:12]}"
    with tempfile.TemporaryDirectory() as scratch:
        mlflow.pyfunc.save_model(
            f"{scratch}/model",
            python_model=str(Path(__file__).with_name("pyfunc.py")),
            # As addresses, because MLflow would decode a percent sign in a plain path.
            artifacts={part: (files / part).resolve().as_uri() for part in (BUNDLE, PROVENANCE)},
            pip_requirements=[f"{package}=={metadata.version(package).partition('+')[0]}" for package in _REQUIRED],
        )
        client.log_artifacts(run_id, f"{scratch}/model", place)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/{place}"
    # MLflow chooses the numbers, and never gives one twice. So a number is skipped by making it and deleting it.
    last = max((known.number for known in list_versions(store, name)), default=0)
    while last < version.number - 1:
        last = int(client.create_model_version(name, source, run_id).version)
        client.delete_model_version(name, str(last))
    card = as_description((files / PROVENANCE / "card.md").read_text(encoding="utf-8"))
    created = version_of(client.create_model_version(name, source, run_id, {**version.tags, **UNJUDGED}, None, card))
    client.update_run(run_id, name=str(created))
    return created


def set_tags(store: Store, name: str, number: int, present: Mapping[str, str], wanted: Mapping[str, str]) -> None:
    """Set those of the `wanted` tags that differ from the `present` ones."""
    for key, value in wanted.items():
        if present.get(key) != value:
            store.client.set_model_version_tag(name, str(number), key, value)


def update_challenger(store: Store, name: str, validation_sha256: str) -> Version:
    """The best by validation mAP50 of the versions scored on today's validation set; of equals, the newest."""
    rivals = [
        version for version in list_versions(store, name) if version.tags.get("validation_sha256") == validation_sha256
    ]
    best = max(rivals, key=lambda version: (round(float(version.tags["val_map50"]), 6), version.number))
    if aliases(store, name).get(CHALLENGER) != best.number:
        store.client.set_registered_model_alias(name, CHALLENGER, str(best.number))
    return best
