"""Keeps a project's fingerprints true to the installed code and libraries, and lets DVC notice an upgrade.

One output of the `prepare` stage is `.threatscope/local/installed/package`, a link to the installed package. So DVC
reruns that stage when a file of the package changes. The folder `installed` is a link too. It takes a detour through
each library's metadata folder, whose name holds the version, and then comes back to the project:

    site-packages/numpy-2.3.1.dist-info/../torch-2.14.1.dist-info/../../PROJECT/.threatscope/local/installation

Upgrading one of those libraries breaks the detour, and DVC finds its output deleted. A plain link for each library
would not do: DVC 3.68 crashes on an output that is a broken link, or that holds one.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from threatscope.config.paths import ProjectPaths
from threatscope.core.files import write_atomically
from threatscope.pipeline.fingerprints.stages import Fingerprint, stage_fingerprints, versions_in
from threatscope.pipeline.links import write_link

logger = logging.getLogger(__name__)

PACKAGE_FOLDER = Path(__file__).resolve().parent.parent
_DETOUR = "installed"  # The name of the link, in the project's local folder. dvc.yaml names it too.
_FOLDERS_PER_LINK = 8  # macOS allows 1,024 bytes in a link.


def write_fingerprints(project: ProjectPaths) -> None:
    """Write each stage's fingerprint for the running installation, and link to it. Log the libraries that changed."""
    fingerprints = stage_fingerprints(PACKAGE_FOLDER)
    stages_by_change = defaultdict(list)
    for stage, fingerprint in fingerprints.items():
        previous = _stored_fingerprint(project, stage)
        if previous == fingerprint.text:
            continue
        write_atomically(project.fingerprint(stage), fingerprint.text.encode())
        previous_versions = versions_in(previous)
        for library in fingerprint.libraries:
            previous_version = previous_versions.get(library.name, library.version)
            if previous_version != library.version:
                stages_by_change[f"{library.name} is {library.version} here, and was {previous_version}"].append(stage)
    _write_links(project, fingerprints.values())
    for change, stages in stages_by_change.items():
        logger.warning(f"{change}. That can change the results of: {', '.join(stages)}.")


def link_installation(project: ProjectPaths) -> None:
    """Tell DVC whether the project's fingerprints are those of the running installation, without changing them.

    If they are not, `prepare` becomes stale. DVC cannot see for itself that another virtual environment is active
    while the former one still exists.
    """
    write_link(project.package_link, PACKAGE_FOLDER)
    if project.fingerprint("ingest").is_file():
        fingerprints = stage_fingerprints(PACKAGE_FOLDER)
        if all(_stored_fingerprint(project, stage) == current.text for stage, current in fingerprints.items()):
            _write_links(project, fingerprints.values())
            return
    (project.local / _DETOUR).unlink(missing_ok=True)


def _stored_fingerprint(project: ProjectPaths, stage: str) -> str:
    path = project.fingerprint(stage)
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def _write_links(project: ProjectPaths, fingerprints: Iterable[Fingerprint]) -> None:
    destination = project.local / "installation"
    write_link(project.package_link, PACKAGE_FOLDER)
    write_link(destination / "package", PACKAGE_FOLDER)
    libraries = {library for fingerprint in fingerprints for library in fingerprint.libraries}
    metadata_folders = sorted({library.metadata_folder for library in libraries if library.metadata_folder})
    folders = [*metadata_folders, PACKAGE_FOLDER]
    next_stop = destination.resolve()
    # The detour is made of several links, of which each leads to the next. They are written from the last.
    for start in reversed(range(0, len(folders), _FOLDERS_PER_LINK)):
        stops = [*folders[start : start + _FOLDERS_PER_LINK], next_stop]
        hops = [os.path.relpath(end, beginning) for beginning, end in pairwise(stops)]
        link = project.local.resolve() / (f"{_DETOUR}-{start}" if start else _DETOUR)
        write_link(link, stops[0].joinpath(*hops))
        next_stop = link
