"""Settings given on the command line, as KEY=VALUE."""

from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from threatscope.core.errors import UsageError


def parse_value(text: str) -> Any:
    """Return the value that `text` would have in params.yaml, such as a number, a list or None."""
    try:
        return YAML(typ="safe").load(text)
    except YAMLError:
        raise UsageError(f"{text!r} is not a value that params.yaml could hold.") from None


def apply_overrides(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `values` with `changes`. A key such as `switches.attention` sets one value in a section."""
    result = dict(values)
    for key, value in changes.items():
        section, dot, inner = key.partition(".")
        if dot:
            result[section] = apply_overrides(result.get(section) or {}, {inner: value})
        else:
            result[key] = value
    return result
