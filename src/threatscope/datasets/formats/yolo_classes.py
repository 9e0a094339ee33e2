"""The files that name a YOLO dataset's classes. Folders that were labelled apart may each have their own."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Any

from threatscope.config.names import fold
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.formats.documents import load_yaml
from threatscope.datasets.formats.file_tree import FileTree

_NAME_LISTS = ("classes.txt", "labels.txt", "classes.names", "obj.names", "_darknet.labels")


@dataclass(frozen=True)
class ClassList:
    """The class names that one file gives."""

    file: str
    names: list[str]  # By id.
    config: dict[str, Any] = field(default_factory=dict)  # All of a YAML file's settings.

    @property
    def folder(self) -> str:
        """The folder that the file is in."""
        return posixpath.dirname(self.file)

    def agrees_with(self, other: "ClassList") -> bool:
        """Return whether both lists have the same names in the same order."""
        return list(map(fold, self.names)) == list(map(fold, other.names))


def class_lists(tree: FileTree) -> list[ClassList]:
    """Return every list of classes in the folder: those in YAML files first, and then those in plain text."""
    lists = []
    for file in tree.files_with_suffix(".yaml", ".yml"):
        if not re.search(r"\bnames\b", tree.read_text(file), re.IGNORECASE):
            continue
        content = load_yaml(tree, file)
        if not isinstance(content, dict):
            continue
        config = {fold(key): value for key, value in content.items() if isinstance(key, str)}
        if "names" in config:
            lists.append(ClassList(file, _parse_names(config["names"], tree.show(file)), config))
    for file in tree.files_named(*_NAME_LISTS):
        names = [name.strip() for name in tree.read_text(file).strip().splitlines()]
        if names:
            lists.append(ClassList(file, _parse_names(names, tree.show(file))))
    return lists


def list_for(folder: str, lists: list[ClassList], tree: FileTree) -> ClassList:
    """Return the list that the label files in `folder` were made with, which is the nearest.

    A YAML file above the folder is what trainers go by, so it outranks the plain lists while those agree.
    """
    plain = [listed for listed in lists if not listed.config]
    above = [listed for listed in lists if listed.config and _is_within(folder, listed.folder)]
    candidates = above if above and all(listed.agrees_with(plain[0]) for listed in plain) else lists

    def nearness(listed: ClassList) -> tuple[int, bool, bool]:
        shared = posixpath.commonpath([folder, listed.folder])
        return len(shared), shared == listed.folder, bool(listed.config)

    best = max(map(nearness, candidates))
    first, *others = [listed for listed in candidates if nearness(listed) == best]
    for other in others:
        if not other.agrees_with(first):
            raise ThreatscopeError(
                f"{tree.show(first.file)} and {tree.show(other.file)} number the classes differently, and either may "
                f"be meant for the labels in {tree.show(folder)}. Put each in the folder of the labels made with it."
            )
    return first


def _is_within(folder: str, outer: str) -> bool:
    return posixpath.commonpath([folder, outer]) == outer


def _parse_names(names: Any, shown: str) -> list[str]:
    """Return the class names in the order of their ids, from a list or from a map of ids to names."""
    if isinstance(names, dict) and all(isinstance(key, str) and key.isdecimal() and len(key) < 6 for key in names):
        by_id = {int(key): name for key, name in names.items()}
        names = [by_id.get(class_id, str(class_id)) for class_id in range(max(by_id, default=-1) + 1)]
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise ThreatscopeError(
            f"{shown}: the classes should be a list of names with no gaps, or a map from ids to names."
        )
    return names
