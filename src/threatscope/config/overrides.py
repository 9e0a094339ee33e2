"""Settings given on the command line, as KEY=VALUE."""

from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from threatscope.core.errors import UsageError


def parse_value(text: str) -> Any:
    """What the text would mean in params.yaml."""
    try:
        return YAML(typ="safe").load(text)
    except YAMLError:
        raise UsageError(f"{text!r} is not a value that params.yaml could hold.") from None


def apply_overrides(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A key such as `switches.attention` reaches into a section."""
    result = dict(values)
    for key, value in changes.items():
        section, dot, inner = key.partition(".")
        result[section] = {**(result.get(section) or {}), inner: value} if dot else value
    return result
