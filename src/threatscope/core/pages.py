"""Renders self-contained HTML pages. A module's template is the `.html` file of the same name beside it."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def render(module_file: str, **values: Any) -> str:
    """Return the HTML of the template beside `module_file`, which is the caller's `__file__`. Values are escaped."""
    template = Path(module_file).with_suffix(".html")
    loader = FileSystemLoader([template.parent, Path(__file__).parent])
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters |= {
        "count": lambda value: f"{value:,}",
        "percent": lambda value: "\N{EN DASH}" if value is None else f"{value:.1%}",
        "score": lambda value: "\N{EN DASH}" if value is None else f"{value:.3f}",
    }
    return jinja.get_template(template.name).render(values)
