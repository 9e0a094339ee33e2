"""Reads the copies of a model's record, and works out which of them is the record. There are up to three:

- `machine`: in git's own folder, where no checkout and no `git clean` reaches.
- `releases`: in the project, from where git and DVC take it to other clones.
- `store`: in MLflow, for machines that have no clone.

The record is the copy that holds all the entries of the others. A shorter copy is only behind. Copies that have
forked are refused until someone chooses one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from threatscope.core.errors import ThreatscopeError
from threatscope.release.registry.model_versions import ModelVersions
from threatscope.runtime.record.entries import DamagedRecord, Entry, common_length, covers, most_complete

if TYPE_CHECKING:
    from threatscope.release.audit_log.mlflow_copy import MlflowCopy
    from threatscope.release.registry.champion_alias import ChampionAlias

_THIS_PROCESS = "this process"
_TO_THE_SECOND = len("2027-03-01T14:30:00")


@dataclass
class Copies:
    """Every copy of one model's record, as it was at one time."""

    model: str
    by_place: dict[str, list[Entry]] = field(default_factory=dict)
    # These two are None if the store was not read.
    mlflow_copy: "MlflowCopy | None" = None
    alias: "ChampionAlias | None" = None

    def agreed_entries(self) -> list[Entry]:
        """Return the copy that holds all the entries of the others. Raises ThreatscopeError if they have forked."""
        entries = most_complete([*self.by_place.values(), []])  # With no copy at all, the record is empty.
        if entries is None:
            raise ThreatscopeError(self._describe_fork())
        return entries

    def are_up_to_date(self, entries: list[Entry]) -> bool:
        """Return whether this machine's copy and MLflow have all of `entries`, so that a sync would do nothing."""
        if self.mlflow_copy and not self.mlflow_copy.is_migrated:
            return False
        if self.alias and not self.alias.is_up_to_date(entries):
            return False
        return all(covers(self.by_place[place], entries) for place in ("machine", "store") if place in self.by_place)

    def entries_missing_from(self, chain: list[Entry]) -> list[Entry]:
        """Return each entry, once, that some copy has and `chain` lacks."""
        missing = {}
        for copy in self.by_place.values():
            for entry in copy:
                if not covers(chain, [entry]):
                    missing[entry.sha256] = entry
        return list(missing.values())

    def _describe_fork(self) -> str:
        """Return the error message for copies that disagree: where they part, how each ends, and what to do."""
        copies = {place: copy for place, copy in self.by_place.items() if copy}
        longest = max(copies.values(), key=len)
        forks = [copy for copy in copies.values() if not covers(longest, copy)]
        shared_count = min(common_length(longest, fork) for fork in forks)

        lines = [f"The copies of the record of {self.model} disagree from entry {shared_count + 1} on:"]
        for place, copy in copies.items():
            last = copy[-1]
            lines.append(
                f"  {place}: {len(copy)} entries, the last `{last.action}` of version {last.version} "
                f"at {last.when[:_TO_THE_SECOND]}"
            )
        lines.append(
            f"Check that MLFLOW_TRACKING_URI is right. Then choose one with `threatscope sync {self.model} --keep "
            "store|releases|machine --reason ...`, which keeps the other entries inside a new one."
        )
        return "\n".join(lines)


def read_copies(
    versions: ModelVersions, last_read: list[Entry], with_store: bool = True, trusted: str | None = None
) -> Copies:
    """Read every copy of the record of the model that `versions` belongs to. Without the store, MLflow is not imported.

    `last_read` is the record as this process last knew it. It counts as a copy, so that a server never steps back in
    time. A damaged copy raises DamagedRecord, unless another place is `trusted`: then it is left out.
    """
    copies = Copies(versions.name)
    reads_store = with_store and versions.has_store
    # A record of format 1 follows the store's alias until it is migrated, so it is not held against the store.
    is_provisional = reads_store and all(entry.format == 1 for entry in last_read)
    if not is_provisional:
        copies.by_place[_THIS_PROCESS] = last_read

    for place, folder in versions.folders.items():
        with _handle_damage(versions.name, place, trusted):
            copies.by_place[place] = folder.read()

    if reads_store:
        from threatscope.release.audit_log.mlflow_copy import MlflowCopy
        from threatscope.release.registry.champion_alias import ChampionAlias

        known = {entry.sha256: entry for copy in copies.by_place.values() for entry in copy}
        with versions.store.translate_errors(), _handle_damage(versions.name, "store", trusted):
            # The alias first. A writer moves it after making its entry, so the entry is then sure to be seen.
            copies.alias = ChampionAlias(versions.store, versions.name)
            copies.mlflow_copy = MlflowCopy(versions.store, versions.name)
            copies.by_place["store"] = copies.mlflow_copy.read(known)
    return copies


@contextmanager
def _handle_damage(model: str, place: str, trusted: str | None) -> Iterator[None]:
    """Add the remedy to an error about a damaged copy; or drop the error, if another place is `trusted`."""
    try:
        yield
    except DamagedRecord as error:
        if trusted is None or trusted == place:
            other_place = "machine" if place == "releases" else "releases"
            raise DamagedRecord(
                f"{error}\nRestore it; or, to replace it with another copy, "
                f"run `threatscope sync {model} --keep {other_place} --reason ...`."
            ) from None
