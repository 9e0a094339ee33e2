"""The page of an audit: one release, for a reader who is not an engineer."""

from collections.abc import Sequence
from pathlib import Path

from threatscope.config.params import read_yaml
from threatscope.core.files import read_json
from threatscope.core.pages import render
from threatscope.datasets.splitting.seen_images import read_seen
from threatscope.release.audit_log import history
from threatscope.release.audit_log.entries import Entry
from threatscope.release.gate.report import verdict_sections
from threatscope.release.gate.result import GateResult
from threatscope.release.lineage.training_data import describe_training_data
from threatscope.release.version_files import BUNDLE, PROVENANCE
from threatscope.runtime.bundle import Bundle

_ACTIONS = {
    "promote": "Passed, and put into service",
    "override": "Put into service by override",
    "rollback": "Put back into service",
    "refused": "Refused",
    "requested": "Asked for in MLflow; not served",
    "moved": "Put into service without the gate",
    "merged": "Copies of the record reconciled",
}


def audit_page(version: str, files: Path, entries: Sequence[Entry], made: str) -> str:
    """`version` is NAME/VERSION, `files` holds its bundle and provenance, and `entries` is the model's whole record.

    `made` is the date to print. The same arguments give the same page.
    """
    bundle, name = Bundle.load(files / BUNDLE), version.partition("/")[0]
    about_it = [entry for entry in entries if entry.bundle_sha256 == bundle.sha256]
    # The verdict that it went into service on, which a later refusal does not undo.
    admissions = [entry for entry in about_it if entry.action in history.GATED]
    verdict = admissions[-1] if admissions else history.last_verdict(entries, bundle.sha256)
    judgement = GateResult.model_validate(verdict.judgement) if verdict and verdict.judgement else None

    params = read_yaml(files / PROVENANCE / "params.yaml")
    tags = next((entry.tags for entry in reversed(about_it) if entry.tags), {})
    # A version that the UI has copied from another model has that model's settings. Without tags, its name is unknown.
    train = params["models"].get(tags.get("registered_as", name), {}).get("train")
    data_file = min((files / PROVENANCE).glob("*.dvc"), default=None)
    dataset_name = tags.get("dataset") or (data_file and data_file.stem) or (train and train["dataset"])
    if train and train["dataset"] != dataset_name:
        train = None
    dataset = params["datasets"].get(dataset_name, {})
    return render(
        __file__,
        version=version,
        made=made,
        bundle=bundle,
        threats=[label for label in bundle.manifest.classes if label not in bundle.manifest.context],
        service=history.service_state(entries, bundle.sha256),
        verdict=verdict,
        was_scored=verdict and history.was_scored(verdict),
        withdrawals=history.withdrawals(entries, bundle.sha256),
        # Without the gate's own answer, which would be green also for a version that has been withdrawn since.
        checks=judgement and verdict_sections(judgement).grounds,
        figures=verdict.figures if verdict and verdict.figures else read_json(files / PROVENANCE / "metrics.json"),
        trained_on=tags.get("trained_on") or (train and describe_training_data(train)),
        has_settings=train is not None,
        images_seen=len(read_seen(files / PROVENANCE / "seen.parquet")),
        dataset_name=dataset_name,
        raw_data=data_file and read_yaml(data_file)["outs"][0],
        data_sha256=tags.get("data_sha256"),
        only=train and train.get("only"),
        started_from=tags.get("donor") or (train and train.get("weights")),
        terms=dataset.get("terms"),
        entries=entries,
        overrides=[entry for entry in entries if entry.action == "override"],
        actions=_ACTIONS,
    )
