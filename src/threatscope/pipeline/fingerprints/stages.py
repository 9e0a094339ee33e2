"""The fingerprint of each stage's code."""

import re
from functools import cache
from pathlib import Path

from threatscope.config.paths import ProjectPaths
from threatscope.core.files import sha256_of, write_atomically
from threatscope.pipeline.installation import PACKAGE_FOLDER, link_installation

STAGES = (
    "ingest",
    "validate",
    "split",
    "balance",
    "bootstrap",
    "denoise",
    "report",
    "train",
    "package",
    "evaluate",
    "register",
    "trial",
)
_IMPORT = re.compile(r"^\s*from threatscope\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def stage_fingerprint(stage: str) -> str:
    return sha256_of(*sources(stage))


def sources(stage: str) -> list[Path]:
    reached, waiting = set(), [PACKAGE_FOLDER / "pipeline" / "stages" / f"{stage}.py"]
    while waiting:
        if (module := waiting.pop()) not in reached:
            reached.add(module)
            waiting += _needs(module)
    return sorted(reached)


@cache
def _needs(module: Path) -> list[Path]:
    """The modules that one imports, and its page template. Ruff keeps all imports in the form that this reads."""
    paths = [module.with_suffix(".html")]
    for package, names in _IMPORT.findall(module.read_text(encoding="utf-8")):
        base = PACKAGE_FOLDER.joinpath(*package.split("."))
        paths += [base.with_suffix(".py"), *(base / f"{name}.py" for name in re.findall(r"\w+", names))]
    return [path for path in paths if path.is_file()]


def write_fingerprints(project: ProjectPaths) -> None:
    link_installation(project)
    for stage in STAGES:
        content, path = f"{stage_fingerprint(stage)}\n".encode(), project.fingerprint(stage)
        if not path.is_file() or path.read_bytes() != content:
            write_atomically(path, content)
