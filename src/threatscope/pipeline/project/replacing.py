"""Decides whether new files repeat an earlier delivery, or may take its place.

An inbox is added again and again as it grows. Replacing its earlier delivery saves keeping every image many times,
but is only allowed when nothing that the earlier one says is lost, and no later delivery would overrule a
correction in the new files.
"""

import filecmp
import hashlib
from collections import Counter
from pathlib import Path

from threatscope.config.names import fold
from threatscope.datasets.dataset import Finding
from threatscope.datasets.formats.file_tree import list_files
from threatscope.datasets.formats.labels import LABELLED_BY, ImageLabels
from threatscope.datasets.ingestion.raw_dataset import RawDataset, delivery_folder, delivery_number
from threatscope.io.review_tags import has_tag

Deliveries = dict[str, list[str]]  # Each delivery's folder, which is "" for the first, and the files in it.


def deliveries_in(raw: Path) -> Deliveries:
    deliveries: Deliveries = {}
    for name in list_files(raw):
        batch = delivery_folder(name)
        deliveries.setdefault(batch, []).append(name.removeprefix(f"{batch}/"))
    return deliveries


def identical_delivery(raw: Path, deliveries: Deliveries, draft: Path) -> str | None:
    """The newest delivery that has exactly the files of `draft`."""
    names = list_files(draft)
    for batch in _newest_first(deliveries):
        files = deliveries[batch]
        if files == names and all(filecmp.cmp(draft / name, raw / batch / name, shallow=False) for name in files):
            return batch
    return None


def replaceable(deliveries: Deliveries, draft: Path) -> list[str]:
    """The deliveries whose file names are all in `draft` too, the newest first."""
    names = set(list_files(draft))
    # The first delivery's folder holds the later ones, so it can be replaced only while it is alone.
    candidates = [batch for batch in _newest_first(deliveries) if batch or len(deliveries) == 1]
    return [batch for batch in candidates if names >= set(deliveries[batch])]


def later_than(batch: str, deliveries: Deliveries) -> Deliveries:
    return {other: files for other, files in deliveries.items() if _number(other) > _number(batch)}


def entries_of(dataset: RawDataset, batch: str) -> dict[str, ImageLabels]:
    """One delivery's images, by their names inside it."""
    return {
        name.removeprefix(f"{batch}/"): entry
        for name, entry in dataset.entries.items()
        if delivery_folder(name) == batch
    }


def is_overruled(dataset: RawDataset, deliveries: Deliveries, batch: str, new: RawDataset, context: list[str]) -> bool:
    """Whether a later delivery would overrule a correction in `new`, if that took the place of the dataset's `batch`.

    Labels that `batch` had already are no correction, or an inbox would undo every night what was corrected elsewhere.
    They do count if the folder itself was changed and changed back, or if they bring back a threat.
    """
    stored = entries_of(dataset, batch)
    later = later_than(batch, deliveries)
    same_folder = {other for other, files in later.items() if set(files) >= set(deliveries[batch])}
    for name, rival_name in _newest_rivals(dataset, later, new).items():
        entry, rival = new.entries[name], dataset.entries[rival_name]
        if _same_labels(entry, rival):
            continue
        earlier = stored.get(name)
        if earlier is None or not _same_labels(entry, earlier) or _authority(entry) != _authority(earlier):
            return True
        # A review set's labels may be a model's, which overrule nothing.
        restores_threat = _threats(entry, context) > _threats(rival, context) and not has_tag(rival_name)
        if restores_threat or delivery_folder(rival_name) in same_folder:
            return True
    return False


def loses_nothing(dataset: RawDataset, batch: str, new: RawDataset) -> bool:
    """Whether `new` has every image of the dataset's `batch`, unchanged and labelled at least as fully."""
    prefix = f"{batch}/" if batch else ""
    images = entries_of(dataset, batch)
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


def _number(batch: str) -> int:
    return delivery_number(f"{batch}/")


def _newest_first(deliveries: Deliveries) -> list[str]:
    return sorted(deliveries, key=_number, reverse=True)


def _newest_rivals(dataset: RawDataset, later: Deliveries, new: RawDataset) -> dict[str, str]:
    """For each image of `new` that the `later` deliveries label with equal authority, its newest name there."""
    theirs = {
        name: dataset.root / name
        for name in sorted(dataset.entries, key=delivery_number)
        if delivery_folder(name) in later
    }
    ours = {name: new.root / name for name in new.entries}
    newest = {(sha256, _authority(dataset.entries[name])): name for name, sha256 in _hashes(theirs, ours).items()}
    keys = {name: (sha256, _authority(new.entries[name])) for name, sha256 in _hashes(ours, theirs).items()}
    return {name: newest[key] for name, key in keys.items() if key in newest}


def _hashes(files: dict[str, Path], others: dict[str, Path]) -> dict[str, bytes]:
    """The hashes of those `files` that have the size of one of the `others`. The rest need not be read."""
    sizes = {path.stat().st_size for path in others.values()}
    hashes = {}
    for name, path in files.items():
        if path.stat().st_size in sizes:
            with path.open("rb") as file:
                hashes[name] = hashlib.file_digest(file, "sha256").digest()
    return hashes


def _same_labels(first: ImageLabels, second: ImageLabels) -> bool:
    return sorted(_boxes(first)) == sorted(_boxes(second)) and first.attributes == second.attributes


def _class_counts(entry: ImageLabels) -> Counter[str]:
    """A box that is given twice counts once."""
    return Counter(name for name, _ in {(fold(box.name), tuple(box.xyxy)) for box in entry.boxes})


def _threats(entry: ImageLabels, context: list[str]) -> int:
    return sum(count for name, count in _class_counts(entry).items() if name not in map(fold, context))


def _boxes(entry: ImageLabels) -> list[tuple[str, list[float]]]:
    return [(box.name, list(box.xyxy)) for box in entry.boxes]


def _says_as_much(later: ImageLabels, earlier: ImageLabels) -> bool:
    return (
        _authority(later) >= _authority(earlier)
        and _class_counts(later) >= _class_counts(earlier)
        and later.attributes.keys() >= earlier.attributes.keys() - {LABELLED_BY}
        and (later.split is not None or earlier.split is None)
    )


def _authority(entry: ImageLabels) -> int:
    """A person's labels rank highest, then the assumption that an image is clean, then a model's labels."""
    if entry.set_aside == "unlabelled":
        return 0
    if entry.set_aside:  # Somebody may have seen a threat in it, though the label cannot be used.
        return 3
    if entry.attributes.get(LABELLED_BY) == "model":
        return 1
    return 2 if entry.assumed else 4


def _errors(reading: RawDataset, prefix: str) -> set[tuple[str, str | None]]:
    """The errors in one delivery's labels, as (rule, image)."""
    errors = [finding for finding in _findings_in(reading, prefix) if finding.severity == "error"]
    return {(error.rule, error.image and error.image.removeprefix(prefix)) for error in errors}


def _unused_labels(reading: RawDataset, prefix: str) -> set[tuple[str, str]]:
    """One delivery's labels that name an image which it lacks, as (file, message)."""
    unused = [finding for finding in _findings_in(reading, prefix) if finding.rule == "missing-image"]
    return {(finding.file.removeprefix(reading.show(prefix)), finding.message) for finding in unused}


def _findings_in(reading: RawDataset, prefix: str) -> list[Finding]:
    batch = prefix.rstrip("/")
    return [
        finding for finding in reading.findings if delivery_folder(finding.file.removeprefix(reading.show(""))) == batch
    ]
