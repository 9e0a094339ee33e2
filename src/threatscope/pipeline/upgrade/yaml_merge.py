"""Applies a template's changes to the user's copy of a YAML file.

The merge goes by structure and not by lines, because `dvc stage add` and editors indent the whole file afresh.
Where the user has changed the same value as the template, the user's value stays, and the conflict is reported.
"""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.util import load_yaml_guess_indent

from threatscope.config.params import dump_yaml


def merge_yaml(users: str, old_template: str, new_template: str) -> tuple[str, list[str]]:
    """Return the user's text with the changes from the old template to the new one, and a sentence for each conflict.

    Text that has all those changes already comes back untouched.
    """
    if users == old_template:
        return new_template, []
    editor = YAML()
    editor.preserve_quotes = True
    document, indent, dash_offset = load_yaml_guess_indent(users, yaml=editor)
    reader = YAML(typ="safe")
    conflicts: list[str] = []
    merged = _merge(document, reader.load(old_template), reader.load(new_template), "", conflicts)
    if merged == reader.load(users):
        return users, conflicts
    return dump_yaml(merged, list_indent=(indent or 2, dash_offset or 0)).decode(), conflicts


def _merge(users: Any, old: Any, new: Any, key: str, conflicts: list[str]) -> Any:
    """Return the merged value at the dotted `key`. Containers are changed in place, which keeps their comments."""
    if new in (old, users):
        return users
    if all(isinstance(value, dict) for value in (users, old, new)):
        _merge_mappings(users, old, new, key, conflicts)
        return users
    if all(isinstance(value, list) for value in (users, old, new)):
        _merge_lists(users, old, new, key, conflicts)
        return users
    if users == old:
        return new
    conflicts.append(f"{key} is {users}, as you set it. This version's template has {new} in place of {old}.")
    return users


def _merge_mappings(
    users: dict[str, Any], old: dict[str, Any], new: dict[str, Any], key: str, conflicts: list[str]
) -> None:
    old = _rename_keys(users, old, new)
    for name in old | new:
        if name not in users:
            if name not in old:  # A key that the user has deleted stays deleted.
                users[name] = new[name]
        elif name in new:
            users[name] = _merge(users[name], old.get(name, {}), new[name], f"{key}.{name}".lstrip("."), conflicts)
        elif users[name] == old[name]:
            del users[name]


def _rename_keys(users: Any, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Rename in `users` each key that the template has renamed, and return `old` with the new names."""
    old = dict(old)
    removed = [name for name in old if name not in new]
    added = [name for name in new if name not in old]
    for old_name, new_name in zip(removed, added, strict=False):
        if old[old_name] == new[new_name] and old_name in users and new_name not in users:
            users.insert(list(users).index(old_name), new_name, users.pop(old_name))
            old[new_name] = old.pop(old_name)
    return old


def _merge_lists(users: list[Any], old: list[Any], new: list[Any], key: str, conflicts: list[str]) -> None:
    removed = [item for item in old if item not in new]
    added = [item for item in new if item not in old]
    # An item that goes and one that comes are taken for one item that was edited.
    for old_item, new_item in zip(removed, added, strict=False):
        index = _find_item(users, old_item, new_item, others=[item for item in old if item != old_item])
        if index is not None:
            users[index] = _merge(users[index], old_item, new_item, f"{key}[{index}]", conflicts)
    for item in removed[len(added) :]:
        if item in users:
            users.remove(item)
    users.extend(item for item in added[len(removed) :] if item not in users)


def _find_item(users: list[Any], old: Any, new: Any, others: list[Any]) -> int | None:
    """Return the index of the user's item that stands for `old`, which `others` are not. None if it was deleted."""

    def likeness(item: Any, template: Any) -> int:
        if isinstance(item, dict) and isinstance(template, dict):
            return sum((name in item) + (item.get(name) == value) for name, value in template.items())
        return int(item == template)

    best_index, best_likeness = None, 0
    for index, item in enumerate(users):
        item_likeness = max(likeness(item, old), likeness(item, new))
        if item_likeness > max([best_likeness, *(likeness(item, other) for other in others)]):
            best_index, best_likeness = index, item_likeness
    return best_index
