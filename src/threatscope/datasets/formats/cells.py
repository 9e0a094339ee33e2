"""Finds the table cells and remarks that say an image holds a threat, such as `label=gun` or `threat=yes`."""

import re
from collections.abc import Iterator, Mapping

from threatscope.config.names import fold, words
from threatscope.datasets.formats.label_heuristics import ThreatNames, is_verdict_heading
from threatscope.datasets.formats.labels import SAYS_CLEAN, Labels

Cells = Mapping[tuple[str, str], list[str]]  # The images that have a text under a heading.

_NO = re.compile(r"no?|f|false|0([.,]0+)?|-1")
# A fraction under `threat` is some detector's score, and no label.
_SAYS_NOTHING = re.compile(r"-*|#?n/?a|nan|null|absent|ok|0?[.,]\d+")
_CLEAN_HEADING = re.compile(r"(is_)?(clean|safe|benign)")
_ADDRESS = re.compile(r"://|\.[a-z]\w{1,3}$")
# These say where an image is from, or what its labeller was asked. A video called `gun_03` has clean frames too.
_ORIGINS = {
    "source", "dataset", "project", "task", "batch", "session", "video", "sequence", "group", "unit", "folder", "path",
    "url", "file", "filename", "id", "question", "prompt", "instruction", "instructions",
}  # fmt: skip


def threat_cells(labels: Labels, cells: Cells, threats: ThreatNames) -> Iterator[tuple[str, str, str]]:
    """Yield (heading, text, image) for each cell by which an image may hold a threat.

    A cell that names or affirms a threat counts for any image. In a column of labels, any other cell that does not say
    "clean" counts too, but only for an image that has no labels.
    """
    headings = {heading for heading, _ in cells}
    threat_headings = set(filter(threats.in_text, headings))
    label_headings = set(filter(is_verdict_heading, headings))
    origin_headings = {
        heading for heading in headings - threat_headings - label_headings if not _ORIGINS.isdisjoint(words(heading))
    }
    clean_headings = {
        heading for heading in headings if _CLEAN_HEADING.fullmatch(heading) or threats.denies_threat(heading)
    }
    label_headings |= {heading for heading, text in cells if heading not in origin_headings and threats.is_threat(text)}
    for (heading, text), images in cells.items():
        if heading in origin_headings:
            continue
        value = fold(text)
        if heading in clean_headings:
            affirms_threat = bool(_NO.fullmatch(value))
        elif _is_negative(value, threats):
            continue
        else:
            affirms_threat = heading in threat_headings or (not _ADDRESS.search(value) and threats.in_text(value))
        if affirms_threat or heading in label_headings:
            yield from (
                (heading, text, image) for image in images if affirms_threat or not labels.entries[image].labelled
            )


def doubt_threat_cells(labels: Labels, threats: ThreatNames) -> None:
    """Add a doubt for each image that has a cell or a remark which speaks of a threat."""
    for file, cells in labels.cells.items():
        suspicious = {image: (heading, text) for heading, text, image in threat_cells(labels, cells, threats)}
        for image, (heading, text) in suspicious.items():
            labels.doubt_mark_without_box(file, f"`{heading}` is {text[:80]!r}", image)


def _is_negative(value: str, threats: ThreatNames) -> bool:
    """Return whether a table's cell says that there is no threat, or says nothing."""
    return any(pattern.fullmatch(value) for pattern in (_NO, _SAYS_NOTHING, SAYS_CLEAN)) or threats.denies_threat(value)
