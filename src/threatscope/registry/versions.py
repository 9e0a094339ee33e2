"""Registered versions: one for each bundle, with what it takes to judge and rebuild it."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import mlflow
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from threatscope.errors import ThreatscopeError, UsageError
from threatscope.inference.bundle import Bundle
from threatscope.registry.store import Store, is_missing

CHAMPION, CHALLENGER = "champion", "challenger"
# threatscope itself is left out: no index has it, and an installer would take a stranger's package of that name.
_REQUIRED = ("mlflow", "openvino", "torch", "torchvision", "ultralytics")


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    source: str
    tags: Mapping[str, str]

    @classmethod
    def of(cls, stored: ModelVersion) -> "Version":
        return cls(stored.name, int(stored.version), stored.source, stored.tags)

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"


def versions(store: Store, name: str) -> list[Version]:
    found: list[Version] = []
    token = None
    while True:
        page = store.client.search_model_versions(f"name = '{name}'", page_token=token)
        found += map(Version.of, page)
        if not (token := page.token):
            return sorted(found, key=lambda version: version.number)


def registered(store: Store, name: str) -> dict[int, Version]:
    """A model's versions by number. Refuses a name that has none."""
    if not (known := re.fullmatch(r"[\w-]+", name) and versions(store, name)):
        raise UsageError(
            f"No model {name} is registered. `threatscope status` lists the models, and `dvc repro` registers them."
        )
    return {version.number: version for version in known}


def aliases(store: Store, name: str) -> dict[str, int]:
    try:
        return {alias: int(number) for alias, number in store.client.get_registered_model(name).aliases.items()}
    except MlflowException as error:
        if is_missing(error):
            return {}
        raise


def resolve(store: Store, model: str, default_alias: str = CHAMPION) -> Version:
    """NAME, NAME@ALIAS or NAME/VERSION."""
    if not (parts := re.fullmatch(r"([A-Za-z0-9][\w-]*)(?:@([\w-]+)|/(\d+))?", model)):
        raise UsageError(f"{model} is no bundle's folder, and not NAME, NAME@ALIAS or NAME/VERSION.")
    name, alias = parts[1], parts[2] or default_alias
    known = registered(store, name)
    number = int(parts[3]) if parts[3] else aliases(store, name).get(alias)
    if number is None:
        advice = (
            f"Run `threatscope promote {name}`, or use {name}@challenger."
            if alias == CHAMPION
            else f"Use {name}/{max(known)}."
        )
        raise UsageError(f"{name} has no {alias}. {advice}")
    if number not in known:
        raise UsageError(f"{name} has no version {number}. Its latest is {max(known)}.")
    return known[number]


def fetch(store: Store, version: Version, part: str, folder: Path) -> Path:
    """Download a version's `bundle` or its `provenance`."""
    address = f"{version.source}/artifacts/{part}"
    return Path(mlflow.artifacts.download_artifacts(address, dst_path=str(folder), tracking_uri=store.uri))


def fetch_bundle(store: Store, version: Version) -> Bundle:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Bundle.load(fetch(store, version, "bundle", Path(scratch)))
    if bundle.sha256 != version.tags.get("bundle_sha256"):
        raise ThreatscopeError(f"The files of {version} are not those that were registered. Restore the artifacts.")
    return replace(bundle, folder=Path(str(version)))  # As messages should name it.


def register(
    store: Store, name: str, run_id: str, bundle: Bundle, parts: Path, tags: Mapping[str, str], card: str
) -> Version:
    """`parts` holds the folders `bundle` and `provenance`. A bundle that is registered already only gets new tags."""
    client, tags = store.client, {**tags, "bundle_sha256": bundle.sha256}
    for version in versions(store, name):
        if version.tags.get("bundle_sha256") == bundle.sha256:
            for key in (key for key, value in tags.items() if version.tags.get(key) != value):
                client.set_model_version_tag(name, str(version.number), key, tags[key])
            return Version.of(client.get_model_version(name, str(version.number)))

    place = f"model-{bundle.sha256[:12]}"
    with tempfile.TemporaryDirectory() as scratch:
        mlflow.pyfunc.save_model(
            f"{scratch}/model",
            python_model=str(Path(__file__).with_name("pyfunc.py")),
            artifacts={part: str(parts / part) for part in ("bundle", "provenance")},
            pip_requirements=[f"{package}=={metadata.version(package).partition('+')[0]}" for package in _REQUIRED],
        )
        client.log_artifacts(run_id, f"{scratch}/model", place)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/{place}"
    return Version.of(client.create_model_version(name, source, run_id, tags, description=card))


def name_challenger(store: Store, name: str, validation_sha256: str) -> Version:
    """The best by validation mAP50 of the versions scored on today's validation set; of equals, the newest."""
    rivals = [
        version for version in versions(store, name) if version.tags.get("validation_sha256") == validation_sha256
    ]
    best = max(rivals, key=lambda version: (round(float(version.tags["val_map50"]), 6), version.number))
    if aliases(store, name).get(CHALLENGER) != best.number:
        store.client.set_registered_model_alias(name, CHALLENGER, str(best.number))
    return best
