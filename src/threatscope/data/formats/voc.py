"""Pascal VOC: an XML file an image, with boxes in pixels."""

import re
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from threatscope.data.formats.labels import Box, Labels, declared_size, numbers
from threatscope.data.formats.tree import Tree

MAX_XML_BYTES = 16 << 20


def recognises(tree: Tree) -> bool:
    root = re.compile(r"<(\w+:)?annotation[\s>/]", re.IGNORECASE)
    return any(tree.has_image_for(name) and root.search(tree.text(name, 4096)) for name in tree.ending(".xml"))


def read(tree: Tree) -> Labels:
    labels = Labels(tree)
    # By the XML file's own name: its <filename> is often stale.
    for file, image in labels.one_file_each(tree.ending(".xml")):
        try:
            if (tree.root / file).stat().st_size > MAX_XML_BYTES:
                raise ValueError(f"the file is over the limit of {MAX_XML_BYTES >> 20} MiB")
            _read_file(labels, ElementTree.fromstring(tree.text(file).strip()), file, image)
        except DefusedXmlException:
            labels.bad(file, "it declares XML entities, which are refused. Remove its DOCTYPE.", image)
        except (ParseError, ValueError) as error:
            labels.bad(file, f"{error}. Correct the file.", image)
    labels.take_split_lists()
    return labels


def _read_file(labels: Labels, root: Element, file: str, image: str) -> None:
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise ValueError(f"its root is <{root.tag}>, not <annotation>")
    entry = labels.entries[image]
    entry.declared_wh = declared_size(root.findtext("size/width"), root.findtext("size/height"))
    objects = list(root.iter("object"))
    unnamed = []
    for thing in objects:
        # Direct children only: <part> and <owner> have names too.
        if name := thing.findtext("name", "").strip():
            corners = [thing.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
            if None in corners:
                raise ValueError(f"the {name} has no <bndbox> with xmin, ymin, xmax and ymax")
            entry.boxes.append(Box(name, numbers(corners), file))
        else:
            unnamed.append(thing)
    if any(thing.find("bndbox") is not None for thing in unnamed) or (unnamed and not entry.boxes):
        entry.set_aside = "nameless-object"
        labels.report("nameless-object", "warning", file, "an <object> has no <name>; the image is set aside.", image)
    elif unnamed:
        labels.report("empty-object", "info", file, "an <object> with no name and no box was passed over.", image)
