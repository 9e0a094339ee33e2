"""Judges what a table's cells, and remarks, say of an image: `label` is `gun`, or `threat` is `yes`."""

import re
from collections.abc import Iterator, Mapping

from threatscope.config.names import fold, words
from threatscope.datasets.formats.label_signs import ThreatNames, is_verdict_heading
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


def speaking_of_threats(labels: Labels, cells: Cells, threats: ThreatNames) -> Iterator[tuple[str, str, str]]:
    """(heading, text, image) for each cell by which an image may hold a threat.

    A cell that names or affirms a threat counts for any image. In a column of labels, so does any other that does
    not say "clean", but only for an image that has no labels.
    """
    headings = {heading for heading, _ in cells}
    about_threats = set(filter(threats.in_text, headings))
    of_labels = set(filter(is_verdict_heading, headings))
    origins = {heading for heading in headings - about_threats - of_labels if not _ORIGINS.isdisjoint(words(heading))}
    about_clean = {heading for heading in headings if _CLEAN_HEADING.fullmatch(heading) or threats.denies_one(heading)}
    of_labels |= {heading for heading, text in cells if heading not in origins and threats.is_one(text)}
    for (heading, text), images in cells.items():
        if heading in origins:
            continue
        value = fold(text)
        if heading in about_clean:
            is_sure = bool(_NO.fullmatch(value))
        elif _is_negative(value, threats):
            continue
        else:
            is_sure = heading in about_threats or (not _ADDRESS.search(value) and threats.in_text(value))
        if is_sure or heading in of_labels:
            yield from ((heading, text, image) for image in images if is_sure or not labels.entries[image].labelled)


def doubt_threat_cells(labels: Labels, threats: ThreatNames) -> None:
    """An image is not clean while a cell that was read with it speaks of a threat."""
    for file, cells in labels.cells.items():
        spoken = {image: (heading, text) for heading, text, image in speaking_of_threats(labels, cells, threats)}
        for image, (heading, text) in spoken.items():
            labels.no_box(file, f"`{heading}` is {text[:80]!r}", image)


def _is_negative(value: str, threats: ThreatNames) -> bool:
    return any(pattern.fullmatch(value) for pattern in (_NO, _SAYS_NOTHING, SAYS_CLEAN)) or threats.denies_one(value)
