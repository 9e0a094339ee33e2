"""Brings a project's copies of dvc.yaml, prefect.yaml and flows/ up to this version, with the user's edits."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml.error import YAMLError

from threatscope.config.paths import ProjectPaths
from threatscope.core.files import rewrite_text_file, write_atomically
from threatscope.pipeline.installation import PACKAGE_FOLDER
from threatscope.pipeline.project.create import TEMPLATE
from threatscope.pipeline.teaching_inputs import INPUTS_FOLDER
from threatscope.pipeline.upgrade.flow_faults import find_faults
from threatscope.pipeline.upgrade.flow_merge import FlowMerge
from threatscope.pipeline.upgrade.flow_source import is_from_old_release, rewrite_imports
from threatscope.pipeline.upgrade.moved_names import MOVED_NAMES, REMOVED_PACKAGE
from threatscope.pipeline.upgrade.yaml_merge import merge_yaml

_CURRENT = PACKAGE_FOLDER / "template"
# The files as the last release copied them. They end in .txt, so that neither DVC nor Python takes them for its own.
_RELEASED = _CURRENT / "0.1.0"
_OLD_PACKAGE_LINK = re.compile(r"\.threatscope/local/package\b")  # An output that only that release's dvc.yaml has.
_IMPORT_PATH = re.compile(r"\bthreatscope(?:\.\w+)+")


@dataclass(frozen=True)
class FileUpgrade:
    """What `upgrade` did to one of the project's files."""

    name: str  # Its path in the project.
    changed: bool
    kept_edits: bool = False  # Whether it holds edits of the user's.
    problems: list[str] = field(default_factory=list)  # What the user must still do, as lines to print.


def upgrade_project_files(project: ProjectPaths) -> list[FileUpgrade]:
    """Upgrade each file, and return those that changed or need the user. A file that was deleted stays deleted."""
    paths = [project.root / "dvc.yaml", project.root / "prefect.yaml", *sorted((project.root / "flows").rglob("*.py"))]
    upgrades = [_upgrade_file(path, project.relative(path)) for path in paths if path.is_file()]
    return [upgrade for upgrade in upgrades if upgrade.changed or upgrade.problems]


def needs_upgrade(project: ProjectPaths) -> bool:
    """Return whether the project is still as version 0.1.0 made it, which its dvc.yaml shows."""
    return _is_old_pipeline((project.root / "dvc.yaml").read_text(encoding="utf-8", errors="replace"))


def _is_old_pipeline(text: str) -> bool:
    return bool(_OLD_PACKAGE_LINK.search(text))


def _upgrade_file(path: Path, name: str) -> FileUpgrade:
    try:
        users = path.read_text(encoding="utf-8-sig")
        if name == "dvc.yaml":
            upgraded, problems = _upgrade_pipeline(users)
        elif name == "prefect.yaml":
            upgraded, problems = _upgrade_deployments(users)
        elif (_RELEASED / f"{name}.txt").is_file() and is_from_old_release(users):
            upgraded, problems = _upgrade_copied_flow(path, name, users)
        else:
            upgraded, problems = _upgrade_own_flow(users)
    except UnicodeDecodeError:
        return FileUpgrade(name, False, problems=["It is not UTF-8. Save it as UTF-8, and run `upgrade` again."])
    except (SyntaxError, YAMLError) as error:
        cause = " ".join(str(error).split())
        return FileUpgrade(name, False, problems=[f"It cannot be parsed: {cause}. Mend it, and run `upgrade` again."])

    if upgraded != users:
        rewrite_text_file(path, upgraded)
    is_copied = name == "prefect.yaml" or (_RELEASED / f"{name}.txt").is_file()
    return FileUpgrade(name, upgraded != users, is_copied and upgraded != _current_template(name), problems)


def _released_template(name: str) -> str:
    return (_RELEASED / f"{name}.txt").read_text(encoding="utf-8")


def _current_template(name: str) -> str:
    sources = {target: source for source, target in TEMPLATE.items()}
    return (_CURRENT / sources.get(name, name)).read_text(encoding="utf-8")


def _upgrade_pipeline(users: str) -> tuple[str, list[str]]:
    if not _is_old_pipeline(users) and INPUTS_FOLDER in users:
        return users, []
    return merge_yaml(users, _released_template("dvc.yaml"), _current_template("dvc.yaml"))


def _upgrade_deployments(users: str) -> tuple[str, list[str]]:
    """Replace the import paths that prefect.yaml names, wherever the user has copied them."""
    upgraded = _IMPORT_PATH.sub(lambda path: MOVED_NAMES.get(path[0], path[0]), users)
    gone = sorted({path for path in _IMPORT_PATH.findall(upgraded) if path.startswith(f"{REMOVED_PACKAGE}.")})
    return upgraded, [f"It names {path}, which this version does not have." for path in gone]


def _upgrade_own_flow(users: str) -> tuple[str, list[str]]:
    """Mend the imports of a file that is not merged with a template, and say what is left to mend."""
    upgraded = rewrite_imports(users)
    return upgraded, [f"It cannot run, because {fault}" for fault in find_faults(upgraded)]


def _upgrade_copied_flow(path: Path, name: str, users: str) -> tuple[str, list[str]]:
    """Merge a flow from the template. If any edit is lost, the user's file is first saved beside it."""
    upgraded, lost_edits = FlowMerge(users, _released_template(name), _current_template(name)).run()
    if not lost_edits:
        return upgraded, []
    backup = _unused_backup_path(path)
    write_atomically(backup, path.read_bytes())
    problems = [f"These edits of yours could not be kept. Make them again from {backup.name}, and then delete it:"]
    for edit in lost_edits:
        problems += [f"  {line}" for line in edit.as_diff()]
    return upgraded, problems


def _unused_backup_path(path: Path) -> Path:
    backup = path.with_name(f"{path.name}.before-upgrade")
    number = 1
    while backup.exists():
        number += 1
        backup = path.with_name(f"{path.name}.before-upgrade-{number}")
    return backup
