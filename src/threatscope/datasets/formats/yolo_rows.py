"""Works out what the numbers after a YOLO row's class are: a box or a polygon, and perhaps keypoints or a score.

The format does not say, so the dataset's other rows must help to tell.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from threatscope.datasets.formats.shapes import from_centre
from threatscope.datasets.formats.values import extent, is_model_score

# How far outside its box a keypoint, or outside its image a box, may lie. A share of the image's side.
_SLACK = 0.02
# A model puts some of the keypoints that it cannot see outside the box.
_LEAST_SHARE_INSIDE = 0.75
# What may follow a row's shape, in the words of the warning.
KEYPOINTS = "keypoints"
SCORE = "a score"
TRACK_ID = "a track id"
SCORED_KEYPOINTS = "keypoints with a model's scores"


class Row(NamedTuple):
    """The numbers of one row. `last_field` is the last as it was written, which tells `3` from `3.0`."""

    values: list[float]  # Those after the class.
    last_field: str


class Shape(NamedTuple):
    """The box of one row, and its polygon if it has one, in shares of the image's sides."""

    xyxy: list[float]
    mask: list[list[float]] | None = None
    passed_over: str | None = None  # What follows the shape in its row, such as KEYPOINTS or SCORE.


def layout_of(rows: Sequence[Row]) -> str | None:
    """Return what follows the box in a dataset's rows of over 5 numbers: KEYPOINTS, SCORED_KEYPOINTS or SCORE.

    Returns None if those rows are polygons, or do not all have one layout.
    """
    longer = [row for row in rows if len(row.values) > 5]
    if len({len(row.values) for row in longer}) != 1 or not all(_box_fits_image(row.values) for row in longer):
        return None
    if all(_has_visibility_flags(row.values) for row in longer):
        return KEYPOINTS
    if len(longer[0].values) == 6:  # A box, a score and a track id; or else a triangle.
        return SCORE if all(_ends_in_track_id(row) and row.values[-1] > 0 for row in longer) else None
    if all(map(_is_rotated_box, longer)):
        return None
    # Read as a polygon, a box's width and height would be a corner, far from the others.
    apart = sum(not _inside(row.values[2:4], row.values) for row in longer) > len(longer) / 2
    return _pose_layout(longer) if apart else None


def _pose_layout(rows: Sequence[Row]) -> str | None:
    """Return the kind of keypoints that follow the boxes, or None if the rows hold no keypoints.

    Keypoints are pairs or triples of numbers. A score, a track id or both may follow them.
    """
    length = len(rows[0].values)
    for trailing, stride in product((0, 1, 2), (2, 3)):
        count, rest = divmod(length - 4 - trailing, stride)
        # With one keypoint and more after it, too many polygons would fit.
        if rest or (trailing and count < 2) or (trailing == 2 and not all(map(_ends_in_track_id, rows))):
            continue
        inside = sum(_keypoints_inside(row.values, count, stride) for row in rows)
        if inside > _LEAST_SHARE_INSIDE * count * len(rows):
            is_scored = any(pose_has_scores(row.values, count, stride) for row in rows)
            return SCORED_KEYPOINTS if is_scored else KEYPOINTS
    return None


def pose_has_scores(values: Sequence[float | str], count: int, stride: int) -> bool:
    """Return whether a box's `count` keypoints, of `stride` numbers each, have scores for flags or after them."""
    end = 4 + count * stride
    flags = values[6:end:3] if stride == 3 else []
    return any(map(is_model_score, [*flags, *values[end:]]))


def all_end_in_scores(rows: Sequence[Row]) -> bool:
    """Return whether every row of one file ends in a score. An odd number in only some is more likely a fault."""
    return all(len(row.values) % 2 == 1 and 0 <= row.values[-1] <= 1 for row in rows)


def shape_of(row: Row, layout: str | None, scored: bool) -> Shape:
    """Return the row's box or polygon. Raises ValueError for a row that fits no layout.

    `layout` is from `layout_of`, and `scored` from `all_end_in_scores`.
    """
    values, passed_over = _split_off_extras(row, layout, scored)
    if len(values) != 4 and (len(values) < 6 or len(values) % 2 == 1):
        raise ValueError(
            f"{len(values)} numbers follow the class, but a box has 4 and a polygon has 3 or more pairs. "
            "A track id may follow, or a score on every row; a rotated box is given by its 4 corners"
        )
    if max(values) > 2:
        raise ValueError(
            f"{max(values):g} looks like pixels, but YOLO's coordinates are shares of the image, from 0 to 1"
        )
    if len(values) == 4:
        return Shape(from_centre(*values), None, passed_over)
    return Shape(extent(values), [values], passed_over)


def _split_off_extras(row: Row, layout: str | None, scored: bool) -> tuple[list[float], str | None]:
    """Return the numbers of the row's box or polygon, and what follows them, if anything does."""
    values = row.values
    if len(values) > 5 and layout:
        return values[:4], layout
    if _has_visibility_flags(values) and 2 in values[6::3]:
        return values[:4], KEYPOINTS
    has_score_and_track_id = len(values) == 6 and _ends_in_track_id(row) and values[-1] >= 2 and 0 <= values[4] <= 1
    if has_score_and_track_id:
        return values[:4], SCORE
    has_one_extra = len(values) > 4 and len(values) % 2 == 1
    if has_one_extra and _ends_in_track_id(row):
        return values[:-1], TRACK_ID
    if has_one_extra and scored:
        return values[:-1], SCORE
    return values, None


def _ends_in_track_id(row: Row) -> bool:
    """Return whether the last number is written as an integer, or is a whole number over 1."""
    return row.last_field.removeprefix("-").isdecimal() or (row.values[-1] > 1 and row.values[-1].is_integer())


def _is_rotated_box(row: Row) -> bool:
    """Return whether the row is four corners whose diagonals halve each other."""
    values = row.values
    return len(values) == 8 and all(
        abs(values[axis] + values[4 + axis] - values[2 + axis] - values[6 + axis]) <= _SLACK for axis in (0, 1)
    )


def _has_visibility_flags(values: list[float]) -> bool:
    """Return whether the box is followed by (x, y, visibility) triples, each with a visibility of 0, 1 or 2."""
    return len(values) > 4 and (len(values) - 4) % 3 == 0 and set(values[6::3]) <= {0, 1, 2}


def _box_fits_image(values: list[float]) -> bool:
    return min(values[2:4]) > 0 and all(-_SLACK <= side <= 1 + _SLACK for side in from_centre(*values[:4]))


def _inside(point_xy: Sequence[float], values: list[float]) -> bool:
    x1, y1, x2, y2 = from_centre(*values[:4])
    return x1 - _SLACK <= point_xy[0] <= x2 + _SLACK and y1 - _SLACK <= point_xy[1] <= y2 + _SLACK


def _keypoints_inside(values: list[float], count: int, stride: int) -> int:
    """Count the keypoints inside the row's box. One that is not visible lies at 0, 0, and counts too."""
    points = [values[start : start + 2] for start in range(4, 4 + count * stride, stride)]
    return sum(_inside(point, values) or not any(point) for point in points)
