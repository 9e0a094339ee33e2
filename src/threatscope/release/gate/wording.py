"""Formats the numbers in the gate's reasons and in its report."""

import re


def format_count(count: int, plural_noun: str) -> str:
    """Return a count with its noun, such as `3 images with a threat` or `1 image with a threat`."""
    if count == 1:
        singular_noun = re.sub(r"s\b", "", plural_noun, count=1)
        return f"1 {singular_noun}"
    return f"{count:,} {plural_noun}"


def format_metric(metric: str, value: float) -> str:
    """Return mAP50 or false boxes as a plain number, and any other metric as a percentage."""
    return f"{value:.3f}" if metric in ("map50", "false_boxes") else f"{value:.1%}"


def format_change(metric: str, value: float) -> str:
    """Return a change with its sign: a plain number for mAP50, and percentage points for any other metric."""
    return f"{value:+.3f}" if metric == "map50" else f"{100 * value:+.1f} points"
