"""Works out each stage's fingerprint: the hash of the code that it can reach, and the versions of its libraries.

A fingerprint is a small text file that the stage depends on in dvc.yaml:

    code: 5d41402abc4b2a76...
    numpy: 2.3.1
    torch: 2.14.1
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from threatscope.config.paths import ProjectPaths
from threatscope.core.files import read_json, write_json
from threatscope.pipeline.fingerprints.libraries import InstalledLibrary, computing_libraries, find_installed

if TYPE_CHECKING:
    from threatscope.pipeline.fingerprints.definitions import Definitions
    from threatscope.pipeline.fingerprints.reachability import ReachedCode


DATASET_STAGES = ("ingest", "validate", "split", "balance", "bootstrap", "denoise", "report")
STAGES = (*DATASET_STAGES, "train", "package", "evaluate", "register", "trial")


class StageCode(TypedDict):
    """The hash of a stage's code, and the import names of the libraries that compute for it."""

    code: str
    libraries: list[str]


class Fingerprint(NamedTuple):
    """All that can change a stage's result, besides its inputs and its settings."""

    code: str
    libraries: list[InstalledLibrary]

    @property
    def text(self) -> str:
        """The content of the stage's fingerprint file."""
        lines = [f"{library.name}: {library.version}\n" for library in self.libraries]
        return "".join([f"code: {self.code}\n", *sorted(lines)])


def versions_in(text: str) -> dict[str, str]:
    """Return the version of each library that a fingerprint file lists."""
    pairs = (line.partition(": ") for line in text.splitlines()[1:])
    return {name: version for name, _, version in pairs}


def stage_fingerprints(package: Path) -> dict[str, Fingerprint]:
    """Return each stage's fingerprint, for the code in the folder `package` and the libraries that are installed."""
    stages = _cached_stage_code(package)
    import_names = {library for stage in stages.values() for library in stage["libraries"]}
    installed = {library: find_installed(library) for library in import_names}
    return {
        name: Fingerprint(stage["code"], [installed[library] for library in stage["libraries"]])
        for name, stage in stages.items()
    }


def stage_code(package: Path, stages: Iterable[str] = STAGES) -> dict[str, StageCode]:
    """Work out the stages' code hashes and libraries from the source in the folder `package`, with no cache."""
    from threatscope.pipeline.fingerprints.definitions import Definitions
    from threatscope.pipeline.fingerprints.hashing import hash_code
    from threatscope.pipeline.fingerprints.sources import SourceTree

    definitions = Definitions(SourceTree({"threatscope": package}))
    results = {}
    for stage in stages:
        code = code_of_stage(definitions, stage)
        libraries = computing_libraries(code.libraries, reads_labels=stage == "ingest")
        results[stage] = StageCode(code=hash_code(code), libraries=libraries)
    return results


def code_of_stage(definitions: "Definitions", stage: str) -> "ReachedCode":
    """Return the code that a stage can reach: from its `run`, and from the code that builds the arguments of `run`."""
    from threatscope.pipeline.fingerprints.boundaries import StageBoundaries
    from threatscope.pipeline.fingerprints.reachability import ReachedCode
    from threatscope.pipeline.fingerprints.sources import Symbol
    from threatscope.pipeline.fingerprints.tokens import Reference

    module = f"threatscope.pipeline.stages.{stage}"
    settings = Symbol(module, "SETTINGS")
    sections = [token.symbol for token in definitions.tokens(settings) if isinstance(token, Reference)]
    entry_points = [
        Symbol(module, "run"),
        settings,
        Symbol(ProjectPaths.__module__, ProjectPaths.__name__),
        Symbol("threatscope.pipeline.stages.dispatch", "run_stage"),
    ]
    return ReachedCode(definitions, entry_points, StageBoundaries(stage, sections).is_left_out)


def _cached_stage_code(package: Path) -> dict[str, StageCode]:
    """Return `stage_code` from the user's cache folder. Analysing the source takes seconds, and every stage asks."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    path = cache_home / "threatscope" / "fingerprints" / f"{_hash_of_files(package)}.json"
    with suppress(OSError, ValueError):
        return read_json(path)
    stages = stage_code(package)
    with suppress(OSError):  # A home folder that is read-only only costs time.
        write_json(path, stages)
    return stages


def _hash_of_files(package: Path) -> str:
    """Hash the names and contents of the package's files. Sizes and times would miss an edit in a container image."""
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", "template"})
        for name in sorted(names):
            content = Path(folder, name).read_bytes()
            digest.update(os.fsencode(f"{folder.removeprefix(str(package))}/{name} {len(content)}\n") + content)
    return digest.hexdigest()
