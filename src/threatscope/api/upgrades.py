"""Upgrades a project that an earlier version made, and reports what was done."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.core.display import Block, Displayable
from threatscope.pipeline.project.configuring import set_params
from threatscope.pipeline.promotion.publishing import publish
from threatscope.pipeline.upgrade.project_files import FileUpgrade, needs_upgrade, upgrade_project_files
from threatscope.pipeline.upgrade.settings import implied_settings
from threatscope.release.audit_log.record import Record
from threatscope.release.audit_log.status import models_with_records, notices


@dataclass(frozen=True, repr=False)
class Upgrade(Displayable):
    """What `Project.upgrade` changed, and what it left for the user to do."""

    files: list[FileUpgrade]  # Those that changed, or that need the user.
    settings: dict[str, float]  # The values that were written into params.yaml, by their dotted keys.
    records: dict[str, int]  # The number of entries in each record that was written to releases/.
    notices: list[str]  # What someone should act on in those records.

    @classmethod
    def run(cls, paths: ProjectPaths, params: Params) -> Self:
        """Migrate the models' records, then params.yaml, then the copied files. An interrupted call can be repeated."""
        records = {}
        all_notices = []
        for name in models_with_records(paths, params):
            record = Record(paths, params.tracking, name)
            published = len(list((paths.releases / name).glob("*.json")))
            if entries := record.sync():
                publish(record)
                all_notices += notices(record)
            if len(entries) > published:
                records[name] = len(entries)
        settings = implied_settings(params) if needs_upgrade(paths) else {}
        if settings:
            set_params(paths, settings)
        return cls(upgrade_project_files(paths), settings, records, all_notices)

    @property
    def complete(self) -> bool:
        """Whether every file is up to date, with all of the user's edits in it."""
        return not any(file.problems for file in self.files)

    def as_json(self) -> dict[str, Any]:
        return {"complete": self.complete, **asdict(self)}

    def blocks(self) -> list[Block]:
        lines: list[Block] = []
        for file in self.files:
            lines.append(f"{file.name}: {_describe(file)}.")
            lines += [f"  {problem}" for problem in file.problems]
        for key, value in self.settings.items():
            lines.append(f"params.yaml: {key} is set to {value}, which the recipe used to imply.")
        for name, entries in self.records.items():
            lines.append(f"releases/{name}: holds the record's {entries:,} entries.")
        if not lines:
            return ["The project is up to date.", *self.notices]
        lines += [*self.notices, "", "Next: look at `git diff`, and commit. Your champions stay in service."]
        if self.records:
            lines.append("Run `dvc push`, if the project has a remote.")
        if any(file.changed for file in self.files):
            lines.append(
                "`dvc repro` runs every stage again, training too, because the code that they run has changed."
            )
            lines.append("A team installs this version on every worker, pushes, and runs `threatscope team setup`.")
        return lines


def _describe(file: FileUpgrade) -> str:
    if not file.changed:
        return "left as it is"
    if file.kept_edits:
        return "upgraded, with some of your edits" if file.problems else "upgraded, with your edits"
    return "upgraded"
