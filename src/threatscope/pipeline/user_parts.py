"""Makes users' own parts inputs of the stages: checked early, fingerprinted, watched by DVC, and tied to bundles.

Each model has a fingerprint file for the parts of its `train` section, and one for those of `evaluate`. DVC cannot
depend on a list of files that params.yaml decides, so an output of `prepare` holds a link to each file. An edit thus
reruns `prepare`, which rewrites the fingerprints, and only a stage whose fingerprint has changed runs again.
"""

import hashlib
from pathlib import Path
from typing import Any

import orjson

from threatscope.config.params import Params
from threatscope.config.parts import Part, parts_in
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, write_atomically
from threatscope.pipeline.fingerprints.libraries import computing_libraries, find_installed
from threatscope.pipeline.links import write_link
from threatscope.runtime.bundle import Bundle
from threatscope.user_code.sources import read_sources

FINGERPRINT_SUFFIX = ".parts.json"
# DVC stops at a link whose file is gone, and shows only the link's name. The detour of `installation` is no help here,
# because a path can pass through a folder but not through a file.
_LINK_ADVICE = "--if-gone-run-threatscope-status"


def parts_fingerprint(settings: Any) -> bytes:
    """Return the JSON that describes the parts in some settings: each one's hash, their files and their libraries."""
    hashes = {}
    libraries = set()
    for key, part in parts_in(settings).items():
        sources = read_sources(part)
        hashes[key] = sources.sha256
        libraries.update(computing_libraries(sources.libraries))
    versions = {library.name: library.version for library in map(find_installed, libraries)}
    content = {"code": hashes, "files": project_files_of(settings), "libraries": versions}
    return orjson.dumps(content, option=orjson.OPT_SORT_KEYS | orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def write_parts_fingerprint(path: Path, settings: Any) -> None:
    """Write `parts_fingerprint` to `path`, unless the file holds it already."""
    content = parts_fingerprint(settings)
    if not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content)


def project_files_of(settings: Any) -> list[str]:
    """Return the project's files that the parts in some settings are made of, as sorted paths from its folder."""
    files = set()
    for part in parts_in(settings).values():
        for file in read_sources(part).files.values():
            if file.is_relative_to(part.folder):
                files.add(file.relative_to(part.folder).as_posix())
    return sorted(files)


def files_named_by(dependency: Path) -> list[str]:
    """Return the project's files that a stage's dependency lists, if it is a fingerprint of parts."""
    return read_json(dependency)["files"] if dependency.name.endswith(FINGERPRINT_SUFFIX) else []


def watch_parts(project: ProjectPaths, params: Params) -> None:
    """Write every model's fingerprints, and the links through which DVC sees an edit. A wrong path raises an error."""
    parts = parts_in(params)
    if parts and FINGERPRINT_SUFFIX not in (project.root / "dvc.yaml").read_text(encoding="utf-8"):
        raise ThreatscopeError(
            f"{next(iter(parts))} names your own code, which this dvc.yaml does not watch. Run `threatscope upgrade`."
        )
    for name, model in params.models.items():
        write_parts_fingerprint(project.parts_fingerprint(name, "train"), model.train)
        write_parts_fingerprint(project.parts_fingerprint(name, "evaluate"), model.evaluate)

    targets: dict[str, Path | None] = {"none": None}  # DVC warns of an output that is empty.
    for part in parts.values():
        for file in read_sources(part).files.values():
            targets[f"{hashlib.sha256(bytes(file)).hexdigest()[:8]}-{file.name}{_LINK_ADVICE}"] = file
    for link in project.part_links.glob("*"):
        if link.name not in targets:
            link.unlink()
    for name, target in targets.items():
        write_link(project.part_links / name, target)


def drop_broken_links(project: ProjectPaths) -> None:
    """Delete the links to files that are gone. DVC stops at a broken link, and reruns `prepare` for a missing one."""
    for link in project.part_links.glob("*"):
        if not link.exists():
            link.unlink()


def with_network_code(bundle: Bundle, settings: Any) -> Bundle:
    """Return a bundle whose network can be built in PyTorch, with the code that the user's `settings` name.

    The manifest only says which of those parts it was, and is refused if that part's code has changed since.
    """
    network = bundle.manifest.network
    if network.code is None:
        return bundle
    part = _same_part(network.code, settings)
    if part is None:
        raise ThreatscopeError(
            f"This needs the code of {network.code.path}, and a bundle's own word is not enough to run it. "
            "Name it as a model's train.network in params.yaml, with the arguments that it was trained with."
        )
    if read_sources(part).sha256 != network.code_sha256:
        raise part.error("Its code has changed since this model was trained. Train again, or `restore` the version.")
    return bundle.with_changes(bundle.files, network=network.model_copy(update={"code": part}))


def _same_part(stored: Part, settings: Any) -> Part | None:
    return next((part for part in parts_in(settings).values() if part.model_dump() == stored.model_dump()), None)
