"""COCO: JSON with boxes and masks. PIDray and CLCXray ship in it."""

import re
from typing import Any

import orjson

from threatscope.data.formats.labels import Box, Labels, attribute_name, declared_size, extent, numbers
from threatscope.data.formats.tree import Tree, split_of_file, stem
from threatscope.errors import ThreatscopeError

_IMAGE_KEYS = {"id", "file_name", "width", "height"}


def files(tree: Tree) -> list[str]:
    keys = re.compile(r'"(images|annotations|categories)"\s*:\s*\[', re.IGNORECASE)
    return [
        name for name in tree.ending(".json") if not tree.has_image_for(name) and keys.search(tree.text(name, 1 << 18))
    ]


def recognises(tree: Tree) -> bool:
    return bool(files(tree))


def parse(text: str, shown: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise ThreatscopeError(f"{shown} is not valid JSON: {error}.") from None


def read(tree: Tree) -> Labels:
    labels = Labels(tree)
    for file in files(tree):
        document = parse(tree.text(file), tree.show(file))
        try:
            if "images" not in document:
                raise KeyError("images")
            if "categories" in document or not stem(file).startswith("captions"):
                _read_file(labels, document, file)
        except KeyError as error:
            raise ThreatscopeError(f"{tree.show(file)} is not COCO: an entry has no {error}. Add it.") from None
        except (TypeError, AttributeError, ValueError):
            raise ThreatscopeError(
                f"{tree.show(file)} is not COCO: images, annotations and categories should be lists of objects."
            ) from None
    return labels


def identity(value: Any) -> str:
    """Tools write one id as 7, 7.0 or "7"."""
    return str(value).strip().removesuffix(".0")


def by_id(entries: list[dict[str, Any]], kind: str, shown: str) -> dict[str, dict[str, Any]]:
    """In the order of the ids, which is also how COCO's own tools break ties between scores."""
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if found.setdefault(identity(entry["id"]), entry) != entry:
            raise ThreatscopeError(f"{shown}: two {kind} have the id {entry['id']}. Give each its own.")
    return {key: found[key] for key in sorted(found, key=lambda key: (len(key), key))}


def _read_file(labels: Labels, document: dict[str, Any], file: str) -> None:
    annotations = document.get("annotations") or []
    categories = by_id(
        document["categories"] if annotations else document.get("categories", []), "categories", labels.tree.show(file)
    )
    names = {key: str(entry["name"]) for key, entry in categories.items()}
    if blank := [key for key, entry in categories.items() if entry["name"] in (None, "")]:
        raise ThreatscopeError(f"{labels.tree.show(file)}: category {blank[0]} has no name. Give it one.")
    labels.classes += [name for name in names.values() if name not in labels.classes]
    level = re.search(r"test_(easy|hard|hidden)$", stem(file).lower())  # PIDray's three test sets
    split = split_of_file(file)

    images: dict[str, str | None] = {}
    for key, given in by_id(document["images"], "images", labels.tree.show(file)).items():
        images[key] = image = labels.locate(file, str(given["file_name"]))
        if image is None:
            continue
        entry = labels.entries[image]
        # A file with no annotation at all is a split whose labels were withheld, not one that was found clean.
        entry.labelled |= bool(annotations)
        entry.declared_wh = declared_size(given.get("width"), given.get("height"))
        extra = {
            attribute_name(k): str(v) for k, v in given.items() if k not in _IMAGE_KEYS and isinstance(v, str | int)
        }
        labels.put_in_split(image, None if "split" in extra else split, file)
        labels.describe(image, extra | ({"difficulty": level[1]} if level else {}), file)

    for place, annotation in enumerate(annotations):
        which = f"annotation {annotation.get('id', place)}"
        if (key := identity(annotation["image_id"])) not in images:
            labels.report("missing-image", "warning", file, f"{which} is on image {key}, which is not in `images`.")
        elif image := images[key]:
            if (category := identity(annotation["category_id"])) not in names:
                message = (
                    f"{which} has category {category}, which is not in `categories`. Add it, or correct the annotation."
                )
                labels.report("unknown-class", "error", file, message, image)
                continue
            try:
                labels.entries[image].boxes.append(box_of(annotation, names[category], file))
            except (ValueError, TypeError) as error:
                labels.bad(file, f"{which}: {error}. Correct it.", image)


def box_of(annotation: dict[str, Any], name: str, file: str) -> Box:
    mask = annotation.get("segmentation") or None
    if isinstance(mask, list):
        parts = [numbers(part) for part in (mask if isinstance(mask[0], list) else [mask])]
        if any(len(part) % 2 for part in parts):
            raise ValueError("a polygon has an odd count of numbers")
        mask = [part for part in parts if len(part) >= 6] or None
    elif mask is not None and not (
        isinstance(mask, dict) and isinstance(mask.get("counts"), str | list) and len(mask.get("size") or ()) == 2
    ):
        raise ValueError("segmentation is neither polygons nor run lengths")
    if bbox := annotation.get("bbox"):
        if len(bbox) != 4:
            raise ValueError(f"bbox has {len(bbox)} numbers, but should be x, y, width and height")
        x, y, width, height = numbers(bbox)
        xyxy = [x, y, x + width, y + height]
    elif isinstance(mask, list):
        xyxy = extent([value for part in mask for value in part])
    else:
        raise ValueError("it has no bbox")
    return Box(name, xyxy, file, mask=mask, crowd=str(annotation.get("iscrowd")).lower() in ("1", "1.0", "true"))


def mask_json(mask: Any) -> str | None:
    return orjson.dumps(mask).decode() if mask else None
