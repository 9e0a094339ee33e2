"""The file that says that a folder's images are generated."""

from pathlib import Path

from threatscope.core.files import sha256_of

MARKER = "SYNTHETIC.md"


def mark_as_sample(folder: Path) -> None:
    notice = "These images are generated. Scores on them say nothing about real scans."
    (folder / MARKER).write_text(f"{notice}\n\nContents: {_contents(folder)}\n")


def is_untouched_sample(folder: Path) -> bool:
    """Whether the folder holds the sample and nothing else, so that deleting it loses nobody's work."""
    return (folder / MARKER).is_file() and _contents(folder) in (folder / MARKER).read_text()


def _contents(folder: Path) -> str:
    files = (path for path in folder.rglob("[!.]*") if path.is_file() and path.name != MARKER)
    return sha256_of(*sorted(files))
