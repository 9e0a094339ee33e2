"""Finds the model versions that a scheduled run has to judge, whichever run trained them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prefect.variables import Variable

from threatscope.config.params import load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.files import sha256_of
from threatscope.release.audit_log.record import Record
from threatscope.release.promotion import requested_version
from threatscope.release.registry.names import CHALLENGER, Reference
from threatscope.runtime.record import history


@dataclass(frozen=True)
class Case:
    """A model version that waits for the gate's verdict. Call `settle` once it has been dealt with."""

    name: str  # The model's, such as gema.
    version: str  # As `promote` takes it, such as gema/3.
    may_promote: bool  # Whether a pass puts it into service with no one asked.
    reason: str  # For the record.
    # A hash of everything that could change the outcome. A request needs none, because its verdict closes it.
    fingerprint: str | None = None

    def is_settled(self) -> bool:
        """Return whether an earlier run has dealt with this very case."""
        return self.fingerprint is not None and Variable.get(self._variable_name) == self.fingerprint

    def settle(self) -> None:
        """Note on the Prefect server that the case has been dealt with, so that later runs leave it alone."""
        if self.fingerprint:
            Variable.set(self._variable_name, self.fingerprint, overwrite=True)

    @property
    def _variable_name(self) -> str:
        # A model's name may have characters that Prefect refuses in a variable's.
        return f"threatscope_judged_{hashlib.sha256(self.name.encode()).hexdigest()[:16]}"


def find_open_cases(project: ProjectPaths, may_promote: Sequence[str], ask: bool) -> Iterator[Case]:
    """Yield each model's open request, and then its challenger unless that has been judged.

    Judge each case before taking the next: a promotion changes the champion that the next case must beat.
    """
    params = load_params(project.params)
    for name in may_promote:
        params.model(name)  # This refuses an unknown name.
    for name, settings in params.models.items():
        record = Record(project, params.tracking, name)
        requested = requested_version(record, record.sync())
        if requested:  # Whoever moved the alias in MLflow has given the approval.
            yield Case(name, str(requested), may_promote=True, reason="Requested in MLflow")

        entries = record.entries()
        if CHALLENGER not in record.versions.aliases():
            continue
        challenger = record.versions.resolve(Reference(name, CHALLENGER), entries)
        # A version that someone has taken out of service does not come back by itself.
        state = history.service_state(entries, challenger.sha256)
        if state in ("champion", "champion, ungated", "withdrawn") or challenger == requested:
            continue
        champion = history.champion(entries)
        champion_sha256 = champion.bundle_sha256 if champion else None
        facts = (challenger.sha256, champion_sha256, settings.gate, name in may_promote, ask)
        test_figures_sha256 = sha256_of(project.model(name).report / "metrics.json")
        fingerprint = hashlib.sha256(repr((facts, test_figures_sha256)).encode()).hexdigest()
        case = Case(name, str(challenger), name in may_promote, "Scheduled retraining", fingerprint)
        if not case.is_settled():
            yield case
