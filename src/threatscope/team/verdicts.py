"""Which challengers a scheduled run still has to judge. It goes by the registry, not by what this run trained."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prefect.variables import Variable

from threatscope.config.params import load_params
from threatscope.files import sha256_of
from threatscope.project.layout import Project
from threatscope.registry.journal import Journal, in_service
from threatscope.registry.store import Store
from threatscope.registry.versions import CHALLENGER, aliases


@dataclass(frozen=True)
class Case:
    name: str
    version: str
    may_promote: bool
    mark: str  # Of everything that could change the outcome.

    @property
    def _variable(self) -> str:
        return f"threatscope_judged_{hashlib.sha256(self.name.encode()).hexdigest()[:16]}"

    def is_settled(self) -> bool:
        return Variable.get(self._variable) == self.mark

    def settle(self) -> None:
        Variable.set(self._variable, self.mark, overwrite=True)


def open_cases(project: Project, may_promote: Sequence[str], ask: bool) -> Iterator[Case]:
    params = load_params(project.params)
    store = Store(project, params.tracking)
    for name in may_promote:
        params.model(name)
    for name, settings in params.models.items():
        with store.speaking():
            challenger, entries = aliases(store, name).get(CHALLENGER), Journal(store, name).entries()
        # What someone has taken out of service does not come back by itself.
        withdrawn = {entry.previous for entry in entries if entry.action in ("rollback", "moved")}
        if challenger not in (None, in_service(entries), *withdrawn):
            facts = challenger, in_service(entries), settings.gate, name in may_promote, ask
            figures = sha256_of(project.model(name).report / "metrics.json")
            mark = hashlib.sha256(repr((facts, figures)).encode()).hexdigest()
            if not (case := Case(name, f"{name}/{challenger}", name in may_promote, mark)).is_settled():
                yield case
