"""Pascal VOC: an XML file per image, with boxes in pixels. LabelMe's XML and roLabelImg's are dialects of it."""

import math
import re
from xml.etree.ElementTree import Element

from threatscope.datasets.formats import shapes
from threatscope.datasets.formats.documents import load_xml
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.signatures import format_of
from threatscope.datasets.formats.values import declared_size, extent, is_true, parse_numbers

MAX_XML_BYTES = 16 << 20
_SHAPES = ("bndbox", "robndbox", "polygon", "segm")


def recognises(tree: FileTree) -> bool:
    """Return whether any image has a VOC XML file of its name."""
    return any(tree.has_image_for(name) and format_of(tree, name) == "voc" for name in tree.files_with_suffix(".xml"))


def read(tree: FileTree) -> Labels:
    """Read each image's XML file, and the splits in `ImageSets`."""
    labels = Labels(tree)
    files = [
        name for name in tree.files_with_suffix(".xml") if tree.has_image_for(name) or format_of(tree, name) == "voc"
    ]
    # By the XML file's own name: its <filename> is often stale.
    for file, image in labels.match_label_files(files):
        try:
            _read_file(labels, load_xml(tree, file, MAX_XML_BYTES), file, image)
        except ValueError as error:
            labels.report_bad_label(file, f"{error}. Correct the file.", image)
    labels.read_split_lists()
    if _is_from_cvat(tree):
        labels.unlabel_blank_splits()
    return labels


def _is_from_cvat(tree: FileTree) -> bool:
    """Return whether CVAT wrote the files.

    Its VOC export has a `labelmap.txt` of colours, and its LabelMe files name Datumaro, on which it is built.
    """
    if any("color_rgb" in tree.read_text(file, 256) for file in tree.files_named("labelmap.txt")):
        return True
    return any(
        "<sourceAnnotation>Datumaro<" in tree.read_text(file, 4096) for file in tree.files_with_suffix(".xml")[:1]
    )


def _read_file(labels: Labels, root: Element, file: str, image: str) -> None:
    """Add the objects of one image's XML file to `labels`. A shape with no class name sets the image aside."""
    if root.tag != "annotation":
        raise ValueError(f"its root is <{root.tag}>, not <annotation>")
    entry = labels.entries[image]
    entry.declared_wh = declared_size(
        root.findtext("size/width") or root.findtext("imagesize/ncols"),
        root.findtext("size/height") or root.findtext("imagesize/nrows"),
    )
    unnamed = []
    for element in root.iter("object"):
        if is_true(element.findtext("deleted")):
            continue
        # Direct children only: <part> and <owner> have names too.
        if name := element.findtext("name", "").strip():
            entry.boxes.append(shapes.with_attributes(_box(element, name, file), _attributes(element)))
        else:
            unnamed.append(element)
    has_unnamed_shape = any(child.tag in _SHAPES for element in unnamed for child in element)
    if has_unnamed_shape or (unnamed and not entry.boxes):
        entry.set_aside = "nameless-object"
        message = "an <object> has no <name>, so the image is set aside. Give the object its class."
        labels.report("nameless-object", "warning", file, message, image)
    elif unnamed:
        labels.report("empty-object", "info", file, "an <object> with no name and no box was passed over.", image)
    if not entry.boxes and is_true(root.findtext("segmented")):
        labels.doubt_mark_without_box(file, "<segmented> says that there is a mask", image)


def _box(element: Element, name: str, file: str) -> Box:
    """Return the upright box of an <object>, from its rotated box, its corners or its polygon."""
    rotated = element.find("robndbox")
    if rotated is not None:
        x, y, width, height, radians = parse_numbers(map(rotated.findtext, ("cx", "cy", "w", "h", "angle")))
        return Box(name, shapes.around_rotated(shapes.from_centre(x, y, width, height), math.degrees(radians)), file)
    for path in ("bndbox", "segm/box"):
        corners = [element.findtext(f"{path}/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
        if None not in corners:
            return Box(name, parse_numbers(corners), file)
    pairs = [(point.findtext("x"), point.findtext("y")) for point in element.findall("polygon/pt")]
    if pairs:
        points = shapes.flat_points(pairs)
        if element.findtext("type", "").strip() == "bounding_box":
            return Box(name, extent(points), file)
        return shapes.polygon_box(name, points, file)
    raise ValueError(f"the {name} has no <bndbox> with xmin, ymin, xmax and ymax")


def _attributes(element: Element) -> dict[str, str | None]:
    """Return an object's attributes. CVAT writes them as elements in VOC, and as `name=value` in LabelMe's XML."""
    attributes: dict[str, str | None] = {"difficult": element.findtext("difficult")}
    attributes["score"] = element.findtext("score") or element.findtext("confidence")
    if (listed := element.find("attributes")) is not None:
        attributes |= re.findall(r"(\w+)=([^,\s]+)", listed.text or "")
        attributes |= {child.findtext("name", "").strip(): child.findtext("value") for child in listed}
    if element.find("segm") is not None:
        attributes.pop("rotation", None)  # The box is around a mask, which lies as it was drawn.
    return attributes
