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
from threatscope.core.files import read_json, write_atomically, write_json
from threatscope.pipeline.fingerprints.stages import Fingerprint, stage_fingerprints, versions_in
from threatscope.pipeline.links import write_link

logger = logging.getLogger(__name__)

PACKAGE_FOLDER = Path(__file__).resolve().parent.parent
_DETOUR = "installed"  # The name of the link, in the project's local folder. dvc.yaml names it too.
_FOLDERS_PER_LINK = 8  # macOS allows 1,024 bytes in a link.


def write_fingerprints(project: ProjectPaths) -> None:
    """Write each stage's fingerprint for the running installation, and link to it. Log the libraries that changed."""
    fingerprints = stage_fingerprints(PACKAGE_FOLDER)
    previous_versions: dict[str, str] = {}
    for stage, fingerprint in fingerprints.items():
        previous = _stored_fingerprint(project, stage)
        previous_versions |= versions_in(previous)
        if previous != fingerprint.text:
            write_atomically(project.fingerprint(stage), fingerprint.text.encode())
    _write_links(project, fingerprints.values())
    _log_new_versions(project, fingerprints, previous_versions)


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


def _log_new_versions(project: ProjectPaths, fingerprints: dict[str, Fingerprint], previous: dict[str, str]) -> None:
    """Say why stages will run again."""
    # DVC deletes the fingerprints before it runs `prepare`, so the versions are kept in this file too.
    path = project.local / "library-versions.json"
    last_seen = read_json(path) if path.is_file() else {}
    stages_of = defaultdict(list)
    for stage, fingerprint in fingerprints.items():
        for library in fingerprint.libraries:
            stages_of[library].append(stage)
    for library, stages in stages_of.items():
        earlier = (last_seen | previous).get(library.name, library.version)
        if earlier != library.version:
            logger.warning(
                f"{library.name} is {library.version} here, and was {earlier}. "
                f"That can change the results of: {', '.join(stages)}."
            )
    versions = {library.name: library.version for library in stages_of}
    if versions != last_seen:
        write_json(path, versions)


def _write_links(project: ProjectPaths, fingerprints: Iterable[Fingerprint]) -> None:
    """Link to the installed package by way of each library's metadata folder, so that an upgrade breaks the link."""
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
