"""What `status`, `history` and `sync` tell of a model: its versions, its champion, and what needs attention."""

from typing import Any

from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.release.audit_log.record import Record
from threatscope.release.registry.names import CHALLENGER, CHAMPION, REFERENCE
from threatscope.runtime.record import history


def models_with_records(project: ProjectPaths, params: Params) -> list[str]:
    """Return the names of the models in params.yaml, and of those that have left it but still have a record here."""
    folders = [*project.releases.glob("*/"), *project.machine_releases.glob("*/")]
    recorded = {folder.name for folder in folders if REFERENCE.fullmatch(folder.name)}
    return sorted(recorded.union(params.models))


def model_status(record: Record) -> dict[str, Any]:
    """Return a model's part of `status --json`.

    It has the number of the version under each alias, where `champion` is the record's and not MLflow's; the numbers
    of all `versions`; and `ungated` or `requested` if they apply.
    """
    entries = record.refresh()
    champion = history.champion(entries)
    status: dict[str, Any] = {CHALLENGER: None, **record.versions.aliases()}
    status[CHAMPION] = champion.version if champion else None
    status["versions"] = [version.number for version in record.versions.in_store()]
    if history.is_ungated(entries):
        status["ungated"] = True
    if request := history.open_request(entries):
        status["requested"] = request.version
    return status


def notices(record: Record) -> list[str]:
    """Return sentences on what someone should act on. The store is not asked again, so refresh `record` first."""
    name = record.name
    entries = record.entries(with_store=False)
    champion = history.champion(entries)
    sentences = []
    if champion and history.is_ungated(entries):
        sentences.append(
            f"{name}/{champion.version} is ungated: an alias alone put it into service. "
            f"Judge it with `threatscope promote {name}@champion`."
        )
    if request := history.open_request(entries):
        sentences.append(
            f"Someone has asked for {name}/{request.version} in MLflow. It is not served; "
            f"`threatscope promote {name}` judges it."
        )
    if record.versions.folders["releases"].read() != entries:
        sentences.append(f"releases/{name} lacks the newest entries. Pull them with git, or run `threatscope sync`.")
    return sentences
