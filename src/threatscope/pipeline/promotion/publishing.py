"""Puts a record and its champions into `releases/`, from where a commit and a `dvc push` take them to other clones."""

from pathlib import Path

from threatscope.core.files import write_atomically
from threatscope.pipeline.dvc import repository
from threatscope.release.audit_log import history
from threatscope.release.audit_log.record import Record
from threatscope.release.registry.model_versions import MissingVersion, all_champions

# DVC would otherwise list each version in a .gitignore, over which two clones' commits could conflict.
# The pattern is not `*/`, which DVC takes to match versions/ itself, and then it finds no .dvc file there.
_GITIGNORE = b"# DVC holds the versions' files.\n/*/versions/????????????\n/*/versions/tmp*\n"


def publish(record: Record) -> None:
    """Write the entries, and have DVC track the files of each version that has been in service."""
    if not (entries := record.write_releases()):
        return
    catalogue, folder = record.versions, record.versions.folders["releases"]
    if not (gitignore := record.project.releases / ".gitignore").exists():
        write_atomically(gitignore, _GITIGNORE)
    needed = {entry.bundle_sha256 for entry in history.succession(entries)}
    for version in all_champions(entries):
        path = folder.version(str(version.sha256))
        is_tracked = path.with_suffix(".dvc").exists()
        if is_tracked and (
            path.is_dir() or not catalogue.has_local_copy(version)
        ):  # The latter only waits for `dvc pull`.
            continue
        try:
            catalogue.save_local_copy(version)
            catalogue.save_local_copy(version, "releases")
        except MissingVersion as error:
            if version.sha256 in needed:
                record.warn(str(error))
            continue
        with repository(record.project) as repo:
            repo.scm_context.quiet = True  # Its advice would go to standard output, which is kept for results.
            repo.add(str(path))


def write_report(record: Record, name: str, page: str) -> Path:
    """Write a judged report. It lies outside `reports/`, which DVC would take for a change."""
    path = record.versions.folders["releases"].path / "reports" / name
    write_atomically(path.with_name(".gitignore"), b"# Reports show pictures, so they stay on this machine.\n*\n")
    write_atomically(path, page.encode())
    return path
