"""Brings a project's copies of dvc.yaml, prefect.yaml and flows/ up to this version, with the user's edits."""

from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml.error import YAMLError

from threatscope.config.paths import ProjectPaths
from threatscope.core.files import write_atomically
from threatscope.pipeline.installation import PACKAGE_FOLDER
from threatscope.pipeline.project.create import TEMPLATE
from threatscope.pipeline.upgrade.flow_merge import merge_flow
from threatscope.pipeline.upgrade.flow_source import find_faults, rewrite_imports
from threatscope.pipeline.upgrade.yaml_merge import merge_yaml

_CURRENT = PACKAGE_FOLDER / "template"
# The files as the last release copied them. They end in .txt, so that neither DVC nor Python takes them for its own.
_RELEASED = _CURRENT / "0.1.0"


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
    """Return whether the project is still as an earlier version made it, which its dvc.yaml shows."""
    users = (project.root / "dvc.yaml").read_text(encoding="utf-8-sig")
    current = _current_template("dvc.yaml")
    if users == current:
        return False
    released = (_RELEASED / "dvc.yaml.txt").read_text(encoding="utf-8")
    return _upgrade_yaml(users, released, current)[0] != users


def _upgrade_file(path: Path, name: str) -> FileUpgrade:
    try:
        users = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        return FileUpgrade(name, False, problems=["It is not UTF-8. Save it as UTF-8, and run `upgrade` again."])
    released_file = _RELEASED / f"{name}.txt"
    released = released_file.read_text(encoding="utf-8") if released_file.is_file() else None

    if released is None:
        upgraded, problems = _upgrade_own_flow(users)
    elif path.suffix == ".py":
        upgraded, problems = _upgrade_copied_flow(path, users, released, _current_template(name))
    else:
        upgraded, problems = _upgrade_yaml(users, released, _current_template(name))

    if upgraded != users:
        line_end = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
        mode = path.stat().st_mode
        write_atomically(path.resolve(), upgraded.replace("\n", line_end).encode())
        path.chmod(mode)
    kept_edits = released is not None and upgraded != _current_template(name)
    return FileUpgrade(name, upgraded != users, kept_edits, problems)


def _current_template(name: str) -> str:
    sources = {target: source for source, target in TEMPLATE.items()}
    return (_CURRENT / sources.get(name, name)).read_text(encoding="utf-8")


def _upgrade_own_flow(users: str) -> tuple[str, list[str]]:
    """Mend the imports of a file that the user wrote, and say what is left to mend."""
    upgraded = rewrite_imports(users)
    return upgraded, [f"It cannot run, because {fault}" for fault in find_faults(upgraded)]


def _upgrade_copied_flow(path: Path, users: str, released: str, current: str) -> tuple[str, list[str]]:
    """Merge a flow from the template. If any edit is lost, the user's file is first saved beside it."""
    upgraded, lost_edits = merge_flow(users, released, current)
    if not lost_edits:
        return _upgrade_own_flow(upgraded)
    backup = _unused_backup_path(path)
    write_atomically(backup, path.read_bytes())
    problems = [f"These edits of yours could not be kept. Make them again from {backup.name}, and then delete it:"]
    for edit in lost_edits:
        problems += [f"  {line}" for line in edit.as_diff()]
    return upgraded, problems


def _upgrade_yaml(users: str, released: str, current: str) -> tuple[str, list[str]]:
    try:
        return merge_yaml(users, released, current)
    except YAMLError as error:
        return users, [f"It is not valid YAML: {' '.join(str(error).split())}. Mend it, and run `upgrade` again."]


def _unused_backup_path(path: Path) -> Path:
    backup = path.with_name(f"{path.name}.before-upgrade")
    number = 1
    while backup.exists():
        number += 1
        backup = path.with_name(f"{path.name}.before-upgrade-{number}")
    return backup
