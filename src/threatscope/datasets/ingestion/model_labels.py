"""Marks the images that a model chose or labelled, in the column `model_role`.

A model's own boxes, taken as truth, make that model and any fine-tuned from it look better than they are. Images that a
model chose are no fair sample, even once their boxes are corrected.
"""

from dataclasses import replace

import polars as pl

from threatscope.config.datasets import Ingest
from threatscope.datasets.dataset import CORNERS, MODEL_CHOSEN, MODEL_LABELLED, Dataset, Finding
from threatscope.datasets.formats.labels import LABELLED_BY, ImageLabels
from threatscope.datasets.ingestion.raw_dataset import RawDataset, delivery_folder, delivery_number
from threatscope.io.review_tags import has_tag, is_altered, labels_hash, matches_tag

_UNCHANGED = "its labels are a model's, and nobody has changed or confirmed them. It is used for training only."
_ALTERED = (
    "it was resized or saved again after a model labelled it, so nothing shows whether a person corrected its labels. "
    "It is used for training only. If they were checked, add it with `--labels confirmed`."
)


def is_from_model(name: str, entry: ImageLabels) -> bool:
    """Return whether the image's name or attributes say that a model chose it, or labelled it at first."""
    return has_tag(name) or _names_a_model(entry)


def mark_model_labels(dataset: Dataset, raw: RawDataset, settings: Ingest) -> Dataset:
    """Fill in `model_role`, and add a finding for each image whose labels are still a model's."""
    declared_source = {name: settings.batch(delivery_folder(name)).labels for name in raw.entries}
    if not any(declared_source[name] == "model" or is_from_model(name, entry) for name, entry in raw.entries.items()):
        return dataset
    all_labels = labels_by_image(dataset)
    roles: dict[str, str] = {}  # By an image's name.
    first_occurrence: dict[str, tuple[str, str]] = {}  # By an image's hash, its first name and its labels' hash there.
    images = dataset.images.drop_nulls("sha256").select("name", "sha256", "width", "height").rows()
    # Images of a review set that a tool has resized or saved again, so that their tag proves nothing.
    altered = {name for name, sha256, width, height in images if is_altered(name, (width, height), sha256)}
    for name, sha256, *_ in sorted(images, key=lambda image: delivery_number(image[0])):
        entry = raw.entries[name]
        if not entry.labelled:
            continue
        labels = all_labels.get(name, [])
        # An image that comes again keeps its role, even if a tool has dropped all that told of it.
        first_name, first_labels = first_occurrence.setdefault(sha256, (name, labels_hash(labels)))
        repeats_model = roles.get(first_name) == MODEL_LABELLED and first_labels == labels_hash(labels)
        is_declared = declared_source[name] == "model" or _names_a_model(entry)
        is_confirmed = declared_source[name] == "confirmed"
        is_unchanged = repeats_model or matches_tag(name, labels, compare_classes=not settings.rename)
        if (is_declared or is_unchanged or name in altered) and not is_confirmed:
            roles[name] = MODEL_LABELLED
        elif is_declared or has_tag(name) or first_name in roles:
            roles[name] = MODEL_CHOSEN

    role = pl.col("name").replace_strict(roles, default=None, return_dtype=pl.String)
    findings = [
        Finding("model-labelled", "warning", raw.show(name), _ALTERED if name in altered else _UNCHANGED, name)
        for name in roles
        if roles[name] == MODEL_LABELLED
    ]
    return replace(dataset, images=dataset.images.with_columns(model_role=role)).with_findings(findings)


def labels_by_image(dataset: Dataset) -> dict[str, list[tuple[str, list[float]]]]:
    """Return the class and the corners, in pixels, of each box, by image. Images with no box are left out."""
    boxes = dataset.boxes.select("image", "class", *CORNERS).rows_by_key("image")
    return {image: [(label, xyxy) for label, *xyxy in rows] for image, rows in boxes.items()}


def _names_a_model(entry: ImageLabels) -> bool:
    return entry.attributes.get(LABELLED_BY, "").casefold() == "model"
