"""The requests and challengers that a scheduled run has to judge, whichever run trained them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prefect.variables import Variable

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.files import sha256_of
from threatscope.release.audit_log import history
from threatscope.release.audit_log.record import Record
from threatscope.release.promotion import requested_version
from threatscope.release.registry.names import CHALLENGER, Reference


@dataclass(frozen=True)
class Case:
    name: str
    version: str
    may_promote: bool
    mark: str | None  # Of everything that could change the outcome. A request needs none.
    reason: str

    @property
    def _variable(self) -> str:
        return f"threatscope_judged_{hashlib.sha256(self.name.encode()).hexdigest()[:16]}"

    def is_settled(self) -> bool:
        return Variable.get(self._variable) == self.mark

    def settle(self) -> None:
        if self.mark:
            Variable.set(self._variable, self.mark, overwrite=True)


def open_cases(project: ProjectPaths, may_promote: Sequence[str], ask: bool) -> Iterator[Case]:
    """Each model's open request, and then its challenger. Judge each case before taking the next."""
    params = load_params(project.params)
    for name in may_promote:
        params.model(name)
    for name, settings in params.models.items():
        record = Record(project, params.tracking, name)
        requested = requested_version(record, record.sync())
        if requested:  # Whoever moved the alias has given the approval. The verdict closes the request.
            yield Case(name, str(requested), True, None, "Requested in MLflow")

        entries = record.entries()
        if CHALLENGER not in record.versions.aliases():
            continue
        challenger = record.versions.resolve(Reference(name, CHALLENGER), entries)
        # What someone has taken out of service does not come back by itself.
        service = history.service_state(entries, challenger.sha256)
        if service in ("champion", "champion, ungated", "withdrawn") or challenger == requested:
            continue
        champion = history.champion(entries)
        facts = challenger.sha256, champion and champion.bundle_sha256, settings.gate, name in may_promote, ask
        figures = sha256_of(project.model(name).report / "metrics.json")
        mark = hashlib.sha256(repr((facts, figures)).encode()).hexdigest()
        case = Case(name, str(challenger), name in may_promote, mark, "Scheduled retraining")
        if not case.is_settled():
            yield case
