"""Marks a folder as generated, so that reports say so and `add` may replace it."""

from pathlib import Path

from threatscope.core.files import sha256_of

MARKER = "SYNTHETIC.md"


def mark_as_sample(folder: Path) -> None:
    """Write the marker file, with a hash of everything else in the folder."""
    notice = "These images are generated. Scores on them say nothing about real scans."
    (folder / MARKER).write_text(f"{notice}\n\nContents: {_hash_contents(folder)}\n")


def is_untouched_sample(folder: Path) -> bool:
    """Return whether the folder holds the sample and nothing else, so deleting it loses nobody's work."""
    return (folder / MARKER).is_file() and _hash_contents(folder) in (folder / MARKER).read_text()


def _hash_contents(folder: Path) -> str:
    files = (path for path in folder.rglob("[!.]*") if path.is_file() and path.name != MARKER)
    return sha256_of(*sorted(files))
