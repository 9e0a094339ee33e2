"""Parses JSON, XML and YAML within limits, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import orjson
from defusedxml import DefusedXmlException, ElementTree
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.formats.file_tree import FileTree, UnreadableFileError

MAX_YAML_BYTES = 1 << 20
MAX_YAML_VALUES = 200_000
# What code raises on a document whose values are not of the expected kinds.
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)


def load_json(tree: FileTree, file: str) -> Any:
    """Return the content of a JSON file. Raises UnreadableFileError if it is too large or not valid."""
    try:
        return orjson.loads(tree.read_text(file))
    except orjson.JSONDecodeError as error:
        raise UnreadableFileError(tree.show(file), f"is not valid JSON: {error}.") from None


def load_xml(tree: FileTree, file: str, max_bytes: int) -> Element:
    """Return the root of an XML file, with all tags in lower case and without namespaces.

    Raises ValueError for a file that is too large, is not valid, or declares entities.
    """
    if (tree.root / file).stat().st_size > max_bytes:
        raise ValueError(f"the file is over the limit of {max_bytes >> 20} MiB")
    try:
        root: Element = ElementTree.fromstring(tree.read_text(file).strip())
    except DefusedXmlException:
        raise ValueError("its DOCTYPE declares XML entities, which are refused") from None
    except ParseError as error:
        raise ValueError(str(error)) from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def load_yaml(tree: FileTree, file: str) -> Any:
    """Return the content of a YAML file. All values stay text, so that a class called `no` or `007` survives."""
    if (tree.root / file).stat().st_size > MAX_YAML_BYTES:
        raise ThreatscopeError(f"{tree.show(file)} is over the limit of {MAX_YAML_BYTES >> 20} MiB for a YAML file.")
    try:
        content = YAML(typ="base").load(tree.read_text(file).expandtabs(2).replace("\N{NO-BREAK SPACE}", " "))
    except (YAMLError, RecursionError, TypeError) as error:
        raise ThreatscopeError(f"{tree.show(file)} is not valid YAML: {' '.join(str(error).split())}") from None
    # Aliases of aliases load quickly, as shared lists, but hold billions of values for whatever walks them.
    values = [content]
    for value in values:
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > MAX_YAML_VALUES:
            raise ThreatscopeError(
                f"{tree.show(file)} holds over {MAX_YAML_VALUES:,} values once its aliases are expanded. "
                "Write the paths and the classes out in full."
            )
    return content


def describe_malformed(error: Exception) -> str:
    """Return a clause for the user on an exception of one of the kinds in MALFORMED."""
    if isinstance(error, KeyError):
        return f"it has no {error}"
    return str(error) if isinstance(error, ValueError) else "a value is missing, or is of the wrong kind"


@contextmanager
def refuse_malformed(tree: FileTree, file: str, format_name: str) -> Iterator[None]:
    """Turn a MALFORMED exception into a ThreatscopeError, for a fault that belongs to no single image."""
    try:
        yield
    except MALFORMED as error:
        raise ThreatscopeError(
            f"{tree.show(file)} cannot be read as {format_name}: {describe_malformed(error)}. "
            "Correct it, or export it again."
        ) from None
