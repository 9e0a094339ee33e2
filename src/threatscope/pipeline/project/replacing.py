"""Decides whether new files repeat an earlier delivery, or may take its place.

An inbox is added again and again as it grows. Replacing its earlier delivery saves keeping every image many times,
but is only allowed when nothing that the earlier one says is lost, and no later delivery would overrule a
correction in the new files.
"""

import filecmp
import hashlib
from collections import Counter
from enum import IntEnum
from pathlib import Path

from threatscope.config.names import fold
from threatscope.datasets.dataset import Finding
from threatscope.datasets.formats.file_tree import list_files
from threatscope.datasets.formats.labels import LABELLED_BY, ImageLabels
from threatscope.datasets.ingestion.raw_dataset import RawDataset, delivery_folder, delivery_number
from threatscope.io.review_tags import has_tag

Deliveries = dict[str, list[str]]  # Each delivery's folder, which is "" for the first, and the files in it.


class _Authority(IntEnum):
    """How much an image's labels are trusted, when two deliveries label the same image."""

    UNLABELLED = 0
    MODEL = 1
    ASSUMED_CLEAN = 2
    UNUSABLE_LABEL = 3  # Somebody may have seen a threat in the image, though the label cannot be used.
    PERSON = 4


def list_deliveries(raw: Path) -> Deliveries:
    """Return the deliveries in a dataset's raw folder, each with its files' names inside it."""
    deliveries: Deliveries = {}
    for name in list_files(raw):
        batch = delivery_folder(name)
        deliveries.setdefault(batch, []).append(name.removeprefix(f"{batch}/"))
    return deliveries


def find_identical_delivery(raw: Path, deliveries: Deliveries, draft: Path) -> str | None:
    """Return the newest delivery that has exactly the files of `draft`, if there is one."""
    names = list_files(draft)
    for batch in _newest_first(deliveries):
        files = deliveries[batch]
        if files == names and all(filecmp.cmp(draft / name, raw / batch / name, shallow=False) for name in files):
            return batch
    return None


def replaceable_deliveries(deliveries: Deliveries, draft: Path) -> list[str]:
    """Return the deliveries of whose file names `draft` has a superset, the newest first."""
    names = set(list_files(draft))
    # The first delivery's folder holds the later ones, so it can be replaced only while it is alone.
    candidates = [batch for batch in _newest_first(deliveries) if batch or len(deliveries) == 1]
    return [batch for batch in candidates if names >= set(deliveries[batch])]


def deliveries_after(batch: str, deliveries: Deliveries) -> Deliveries:
    """Return the deliveries that were added after `batch`."""
    return {other: files for other, files in deliveries.items() if _number(other) > _number(batch)}


def delivery_labels(dataset: RawDataset, batch: str) -> dict[str, ImageLabels]:
    """Return the labels of one delivery's images, by the images' names inside it."""
    return {
        name.removeprefix(f"{batch}/"): entry
        for name, entry in dataset.entries.items()
        if delivery_folder(name) == batch
    }


def is_overruled(dataset: RawDataset, deliveries: Deliveries, batch: str, new: RawDataset, context: list[str]) -> bool:
    """Say whether a later delivery would overrule a correction in `new`, if `new` replaced the delivery `batch`.

    Labels that `batch` had already are no correction, or an inbox would undo every night what was corrected elsewhere.
    Such labels do count if the folder itself was changed and changed back, or if they bring back a threat.
    """
    stored = delivery_labels(dataset, batch)
    later = deliveries_after(batch, deliveries)
    same_folder = {other for other, files in later.items() if set(files) >= set(deliveries[batch])}
    for name, later_name in _later_duplicates(dataset, later, new).items():
        entry = new.entries[name]
        later_entry = dataset.entries[later_name]
        if _same_labels(entry, later_entry):
            continue
        earlier = stored.get(name)
        if earlier is None or not _same_labels(entry, earlier) or _authority(entry) != _authority(earlier):
            return True
        # A review set's labels may be a model's, which overrule nothing.
        restores_threat = _count_threats(entry, context) > _count_threats(later_entry, context) and not has_tag(
            later_name
        )
        if restores_threat or delivery_folder(later_name) in same_folder:
            return True
    return False


def loses_nothing(dataset: RawDataset, batch: str, new: RawDataset) -> bool:
    """Say whether `new` has every image of the delivery `batch`, unchanged and labelled at least as fully."""
    prefix = f"{batch}/" if batch else ""
    images = delivery_labels(dataset, batch)
    new_errors = _errors(new, "") - _errors(dataset, prefix)
    if any(image is None or image in images for _, image in new_errors):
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


def _later_duplicates(dataset: RawDataset, later: Deliveries, new: RawDataset) -> dict[str, str]:
    """Map each image of `new` to its newest duplicate in the `later` deliveries whose labels have equal authority."""
    later_files = {
        name: dataset.root / name
        for name in sorted(dataset.entries, key=delivery_number)
        if delivery_folder(name) in later
    }
    new_files = {name: new.root / name for name in new.entries}
    newest = {
        (sha256, _authority(dataset.entries[name])): name for name, sha256 in _hashes(later_files, new_files).items()
    }
    keys = {name: (sha256, _authority(new.entries[name])) for name, sha256 in _hashes(new_files, later_files).items()}
    return {name: newest[key] for name, key in keys.items() if key in newest}


def _hashes(files: dict[str, Path], others: dict[str, Path]) -> dict[str, bytes]:
    """Hash those `files` that have the size of one of the `others`. The rest cannot be duplicates, and are not read."""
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
    """Count the boxes of each class. A box that is given twice counts once."""
    return Counter(name for name, _ in {(fold(box.name), tuple(box.xyxy)) for box in entry.boxes})


def _count_threats(entry: ImageLabels, context: list[str]) -> int:
    return sum(count for name, count in _class_counts(entry).items() if name not in map(fold, context))


def _boxes(entry: ImageLabels) -> list[tuple[str, list[float]]]:
    return [(box.name, list(box.xyxy)) for box in entry.boxes]


def _says_as_much(later: ImageLabels, earlier: ImageLabels) -> bool:
    """Say whether `later` has at least the authority, the boxes, the attributes and the split that `earlier` has."""
    return (
        _authority(later) >= _authority(earlier)
        and _class_counts(later) >= _class_counts(earlier)
        and later.attributes.keys() >= earlier.attributes.keys() - {LABELLED_BY}
        and (later.split is not None or earlier.split is None)
    )


def _authority(entry: ImageLabels) -> _Authority:
    if entry.set_aside == "unlabelled":
        return _Authority.UNLABELLED
    if entry.set_aside:
        return _Authority.UNUSABLE_LABEL
    if entry.attributes.get(LABELLED_BY) == "model":
        return _Authority.MODEL
    return _Authority.ASSUMED_CLEAN if entry.assumed else _Authority.PERSON


def _errors(dataset: RawDataset, prefix: str) -> set[tuple[str, str | None]]:
    """Return the errors in one delivery's labels, as (rule, image)."""
    errors = [finding for finding in _findings_in(dataset, prefix) if finding.severity == "error"]
    return {(error.rule, error.image and error.image.removeprefix(prefix)) for error in errors}


def _unused_labels(dataset: RawDataset, prefix: str) -> set[tuple[str, str]]:
    """Return one delivery's labels that name an image which it lacks, as (file, message)."""
    unused = [finding for finding in _findings_in(dataset, prefix) if finding.rule == "missing-image"]
    return {(finding.file.removeprefix(dataset.show(prefix)), finding.message) for finding in unused}


def _findings_in(dataset: RawDataset, prefix: str) -> list[Finding]:
    batch = prefix.rstrip("/")
    return [
        finding for finding in dataset.findings if delivery_folder(finding.file.removeprefix(dataset.show(""))) == batch
    ]
