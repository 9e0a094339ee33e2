"""register: each model's run, report and bundle in MLflow. It works from files alone, so it can fill any store."""

import shutil
import tempfile
from pathlib import Path

from threatscope.config.params import Params
from threatscope.data.dataset import Dataset
from threatscope.data.summary import in_words
from threatscope.files import read_json
from threatscope.inference.bundle import Bundle
from threatscope.progress import say
from threatscope.project.layout import ModelFolders, Project
from threatscope.project.stamps import stamp_store
from threatscope.registry.card import model_card
from threatscope.registry.donors import DONOR_TAGS
from threatscope.registry.runs import RunRecord, sync, with_test_figures
from threatscope.registry.store import Store
from threatscope.registry.versions import name_challenger, register


def run(project: Project, params: Params) -> None:
    store = Store(project, params.tracking)
    with store.speaking():
        for name, settings in params.models.items():
            dataset = settings.train.dataset
            _register(store, project.model(name), dataset, params.datasets[dataset].terms)
        stamp_store(project, store.uri, store.identity())


def log_run(store: Store, folders: ModelFolders, tags: dict[str, str] | None = None) -> tuple[RunRecord, str]:
    """A finished run with its test figures and report. Returns its record, and its id in this store."""
    record = RunRecord.parse(read_json(folders.run / "run.json"), folders.run)
    record = with_test_figures(record, read_json(folders.report / "metrics.json"))
    record = record.model_copy(update={"tags": record.tags | (tags or {})})
    run_id = sync(store, record, read_json(folders.run / "history.json"), "FINISHED")
    page = folders.report / ("report.html" if store.settings.pixels else "report-without-pixels.html")
    store.client.log_text(run_id, page.read_text(encoding="utf-8"), "report.html")
    store.client.log_artifact(run_id, str(folders.report / "metrics.json"))
    return record, run_id


def _register(store: Store, folders: ModelFolders, dataset: str, terms: str | None) -> None:
    project, bundle = store.project, Bundle.load(folders.bundle)
    record, run_id = log_run(store, folders)
    data = in_words(Dataset.load(project.derived(dataset, "split")))
    card = model_card(record, bundle, read_json(folders.report / "metrics.json"), data, terms)
    tags = {key: str(value) for key, value in read_json(folders.bundle / "validation.json").items()}
    tags |= {key: record.tags[key] for key in ("data_sha256", "synthetic_data", *DONOR_TAGS) if key in record.tags}
    tags |= {"dataset": dataset, "commit": record.tags.get("mlflow.source.git.commit", "none")}

    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(folders.bundle, Path(scratch) / "bundle")
        provenance = Path(scratch) / "provenance"
        provenance.mkdir()
        (provenance / "card.md").write_text(card, encoding="utf-8")
        # The commit at training time predates these, so the version keeps its own.
        kept = [
            project.params,
            project.root / "dvc.lock",
            project.root / "dvc.yaml",
            project.raw(f"{dataset}.dvc"),
            project.ledger(dataset),
        ]
        for path in [*filter(Path.is_file, kept), folders.run / "seen.parquet", folders.report / "metrics.json"]:
            shutil.copyfile(path, provenance / path.name)
        version = register(store, folders.name, run_id, bundle, Path(scratch), tags, card)
    best = name_challenger(store, folders.name, tags["validation_sha256"])
    say(
        f"{version} is the challenger"
        if best == version
        else f"{version} is registered; {best} scores higher on validation data, and stays the challenger"
    )
