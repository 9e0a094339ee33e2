"""Links from a project to the installed code, through which DVC notices an upgrade."""

from pathlib import Path

from threatscope.config.paths import ProjectPaths
from threatscope.pipeline.links import write_link

PACKAGE_FOLDER = Path(__file__).resolve().parent.parent


def link_installation(project: ProjectPaths) -> None:
    """Point the project's links at the installation that is running."""
    write_link(project.local / "package", PACKAGE_FOLDER)
