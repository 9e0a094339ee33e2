"""Where a model stands, as `status` and `history` tell it."""

from typing import Any

from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.release.audit_log import history
from threatscope.release.audit_log.record import Record
from threatscope.release.registry.names import CHALLENGER, CHAMPION, REFERENCE


def models_with_records(project: ProjectPaths, params: Params) -> list[str]:
    """The models of params.yaml, and those that have left it but still have a record here."""
    folders = [*project.releases.glob("*/"), *project.machine_releases.glob("*/")]
    return sorted({*params.models, *(folder.name for folder in folders if REFERENCE.fullmatch(folder.name))})


def model_status(record: Record) -> dict[str, Any]:
    """The versions' numbers, the aliases and the record's champion; and `ungated` or `requested` if they apply."""
    entries = record.refresh()
    champion, request = history.champion(entries), history.open_request(entries)
    facts: dict[str, Any] = {CHALLENGER: None, **record.versions.aliases()}
    facts[CHAMPION] = champion.version if champion else None
    facts["versions"] = [version.number for version in record.versions.in_store()]
    if history.is_ungated(entries):
        facts["ungated"] = True
    if request:
        facts["requested"] = request.version
    return facts


def notices(record: Record) -> list[str]:
    """What someone should act on, as sentences. It goes by what `record` has last read."""
    name, entries, found = record.name, record.entries(with_store=False), []
    if (champion := history.champion(entries)) and history.is_ungated(entries):
        found.append(
            f"{name}/{champion.version} is ungated: an alias alone put it into service. "
            f"Judge it with `threatscope promote {name}@champion`."
        )
    if request := history.open_request(entries):
        found.append(
            f"Someone has asked for {name}/{request.version} in MLflow. It is not served; "
            f"`threatscope promote {name}` judges it."
        )
    if record.versions.folders["releases"].read() != entries:
        found.append(f"releases/{name} lacks the newest entries. Pull them with git, or run `threatscope sync`.")
    return found
