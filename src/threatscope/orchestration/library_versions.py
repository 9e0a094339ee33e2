"""Checks that a worker has the library versions that a job's fingerprints list.

A stage is recorded under the versions of the machine that ran it. If those are not the sender's, the sender would
find the stage stale for ever, and would package a model that other libraries have trained.
"""

import socket

from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json
from threatscope.pipeline.fingerprints.libraries import DISTRIBUTIONS, find_installed
from threatscope.pipeline.fingerprints.stages import STAGES, versions_in
from threatscope.pipeline.user_parts import FINGERPRINT_SUFFIX

# A fingerprint lists a library by its usual name for pip, such as pillow for PIL.
_IMPORT_NAMES = {distributions[0]: import_name for import_name, distributions in DISTRIBUTIONS.items()}


def require_senders_libraries(job: ProjectPaths, stage: str) -> None:
    """Raise an error that names each library whose version here is not the one on the machine that sent the job.

    `job` is the unpacked archive. It holds only the fingerprints that `stage` depends on, so no other library counts.
    """
    differences = []
    for name, senders_version in sorted(_listed_versions(job).items()):
        version_here = find_installed(_IMPORT_NAMES.get(name, name)).version
        if version_here != senders_version:
            differences.append(f"{name} is {version_here} on this worker, and {senders_version} where the flow runs.")
    if differences:
        problem = f"The worker on {socket.gethostname()} did not run {stage}, because its libraries differ:"
        advice = (
            "Install the same versions on both machines, as `pip install --constraint constraints.txt` does, or use "
            "the same image. Then restart the worker, and run the flow again."
        )
        raise ThreatscopeError("\n".join([problem, *differences, advice]))


def _listed_versions(job: ProjectPaths) -> dict[str, str]:
    """Return each library's version from the fingerprints of the stage and of the user's own parts."""
    versions: dict[str, str] = {}
    for stage in STAGES:
        if job.fingerprint(stage).is_file():
            versions |= versions_in(job.fingerprint(stage).read_text(encoding="utf-8"))
    for path in job.root.rglob(f"*{FINGERPRINT_SUFFIX}"):
        versions |= read_json(path)["libraries"]
    return versions
