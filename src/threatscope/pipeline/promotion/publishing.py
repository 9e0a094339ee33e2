"""Puts a record and its champions into `releases/`, from where a commit and a `dvc push` take them to other clones."""

from threatscope.core.files import write_atomically
from threatscope.pipeline.dvc import repository, track
from threatscope.release.audit_log.record import Record
from threatscope.release.registry.model_versions import MissingVersion, all_champions
from threatscope.runtime.record import history

# DVC would otherwise list each version in a .gitignore, over which two clones' commits could conflict.
# The pattern is not `*/`, which DVC takes to match versions/ itself, and then it finds no .dvc file there.
_GITIGNORE = b"# DVC holds the versions' files.\n/*/versions/????????????\n/*/versions/tmp*\n"


def publish(record: Record) -> None:
    """Write the entries into `releases/`, and have DVC track the files of each version that has been in service."""
    entries = record.write_releases()
    if not entries:
        return
    gitignore = record.project.releases / ".gitignore"
    if not gitignore.exists():
        write_atomically(gitignore, _GITIGNORE)

    versions = record.versions
    reachable_by_rollback = {entry.bundle_sha256 for entry in history.succession(entries)}
    for champion in all_champions(entries):
        folder = versions.folders["releases"].version_folder(str(champion.sha256))
        is_tracked = folder.with_suffix(".dvc").exists()
        if is_tracked and folder.is_dir():
            continue
        if is_tracked and not versions.has_local_copy(champion):  # It only waits for `dvc pull`.
            continue
        try:
            versions.save_local_copy(champion, "machine")
            versions.save_local_copy(champion, "releases")
        except MissingVersion as error:
            if champion.sha256 in reachable_by_rollback:
                record.warn_once(str(error))
            continue
        with repository(record.project) as repo:
            track(repo, folder)
