"""Decides whether new files repeat an earlier delivery, or may take its place.

An inbox is added again and again as it grows. Replacing its earlier delivery saves keeping every image many times,
but is only allowed when nothing that the earlier one says is lost.
"""

import filecmp
from pathlib import Path

from threatscope.data.dataset import Finding
from threatscope.data.formats.labels import LABELLED_BY, Entry
from threatscope.data.formats.tree import list_files
from threatscope.data.reading import Reading, batch_of
from threatscope.data.review_tags import has_tag

Deliveries = dict[str, list[str]]  # Each delivery's folder, which is "" for the first, and the files in it.


def deliveries_in(raw: Path) -> Deliveries:
    deliveries: Deliveries = {}
    for name in list_files(raw):
        batch = batch_of(name)
        deliveries.setdefault(batch, []).append(name.removeprefix(f"{batch}/"))
    return deliveries


def identical_delivery(raw: Path, deliveries: Deliveries, draft: Path) -> str | None:
    """The delivery that has exactly the files of `draft`."""
    names = list_files(draft)
    for batch, files in deliveries.items():
        if files == names and all(filecmp.cmp(draft / name, raw / batch / name, shallow=False) for name in files):
            return batch
    return None


def replaceable(deliveries: Deliveries, draft: Path) -> list[str]:
    """The deliveries whose file names are all in `draft` too, the newest first."""
    names = set(list_files(draft))
    # The first delivery's folder holds the later ones, so it can be replaced only while it is alone.
    candidates = [batch for batch in deliveries if batch or len(deliveries) == 1]
    return [batch for batch in reversed(candidates) if names >= set(deliveries[batch])]


def loses_nothing(dataset: Reading, batch: str, new: Reading) -> bool:
    """Whether `new` has every image of the dataset's `batch`, unchanged and labelled at least as fully."""
    prefix = f"{batch}/" if batch else ""
    images = {name.removeprefix(prefix): entry for name, entry in dataset.entries.items() if batch_of(name) == batch}
    if any(image is None or image in images for _, image in _errors(new, "") - _errors(dataset, prefix)):
        return False
    # Labels that came before their images may have gone from the new files.
    if _unused_labels(dataset, prefix) - _unused_labels(new, ""):
        return False
    for name, earlier in images.items():
        later = new.entries.get(name)
        if later is None or not _says_as_much(later, earlier):
            return False
        # Which of two versions of a review set is the corrected one shows only once the images are read.
        if has_tag(name) and _boxes(later) != _boxes(earlier):
            return False
        if not filecmp.cmp(dataset.root / batch / name, new.root / name, shallow=False):
            return False
    return True


def _boxes(entry: Entry) -> list[tuple[str, list[float]]]:
    return [(box.name, list(box.xyxy)) for box in entry.boxes]


def _says_as_much(later: Entry, earlier: Entry) -> bool:
    return (
        _authority(later) >= _authority(earlier)
        and len(later.boxes) >= len(earlier.boxes)
        and later.attributes.keys() >= earlier.attributes.keys() - {LABELLED_BY}
        and (later.split is not None or earlier.split is None)
    )


def _authority(entry: Entry) -> int:
    """A person's labels rank highest, then the assumption that an image is clean, then a model's labels."""
    if entry.set_aside == "unlabelled":
        return 0
    if entry.set_aside:  # Somebody may have seen a threat in it, though the label cannot be used.
        return 3
    if entry.attributes.get(LABELLED_BY) == "model":
        return 1
    return 2 if entry.assumed else 4


def _errors(reading: Reading, prefix: str) -> set[tuple[str, str | None]]:
    """The errors in one delivery's labels, as (rule, image)."""
    errors = [finding for finding in _findings_in(reading, prefix) if finding.severity == "error"]
    return {(error.rule, error.image and error.image.removeprefix(prefix)) for error in errors}


def _unused_labels(reading: Reading, prefix: str) -> set[tuple[str, str]]:
    """One delivery's labels that name an image which it lacks, as (file, message)."""
    unused = [finding for finding in _findings_in(reading, prefix) if finding.rule == "missing-image"]
    return {(finding.file.removeprefix(reading.show(prefix)), finding.message) for finding in unused}


def _findings_in(reading: Reading, prefix: str) -> list[Finding]:
    batch = prefix.rstrip("/")
    return [finding for finding in reading.findings if batch_of(finding.file.removeprefix(reading.show(""))) == batch]
