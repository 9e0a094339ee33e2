"""What the numbers after a YOLO row's class mean. The format does not say, so other rows must help to tell."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from threatscope.datasets.formats.labels import extent, is_model_score
from threatscope.datasets.formats.shapes import from_centre

# How far outside its box a keypoint, or outside its image a box, may lie. A share of the image's side.
_SLACK = 0.02
# A model puts some of the keypoints that it cannot see outside the box.
_LEAST_SHARE_INSIDE = 0.75
SCORED_KEYPOINTS = "keypoints with a model's scores"


class Row(NamedTuple):
    values: list[float]  # Those after the class.
    last_field: str


class Shape(NamedTuple):
    xyxy: list[float]
    mask: list[list[float]] | None = None
    passed_over: str | None = None  # What follows the shape in its row, such as "keypoints" or "a score".


def layout_of(rows: Sequence[Row]) -> str | None:
    """What follows the box in all of a dataset's longer rows, if they only look like polygons."""
    longer = [row for row in rows if len(row.values) > 5]
    if len({len(row.values) for row in longer}) != 1 or not all(_box_fits_image(row.values) for row in longer):
        return None
    if all(_has_visibility_flags(row.values) for row in longer):
        return "keypoints"
    if len(longer[0].values) == 6:
        return "a score" if all(_is_track_id(row) and row.values[-1] > 0 for row in longer) else None
    if all(map(_is_rotated_box, longer)):
        return None
    # Read as a polygon, a box's width and height would be a corner, far from the others.
    apart = sum(not _inside(row.values[2:4], row.values) for row in longer) > len(longer) / 2
    return _pose_layout(longer) if apart else None


def _pose_layout(rows: Sequence[Row]) -> str | None:
    """Keypoints are pairs or triples. A score, a track id or both may follow them."""
    length = len(rows[0].values)
    for trailing, stride in product((0, 1, 2), (2, 3)):
        count, rest = divmod(length - 4 - trailing, stride)
        # With one keypoint and more after it, too many polygons would fit.
        if rest or (trailing and count < 2) or (trailing == 2 and not all(map(_is_track_id, rows))):
            continue
        inside = sum(_keypoints_inside(row.values, count, stride) for row in rows)
        if inside > _LEAST_SHARE_INSIDE * count * len(rows):
            is_scored = any(pose_has_scores(row.values, count, stride) for row in rows)
            return SCORED_KEYPOINTS if is_scored else "keypoints"
    return None


def pose_has_scores(values: Sequence[float | str], count: int, stride: int) -> bool:
    """Whether a box's `count` keypoints, of `stride` numbers each, have scores for flags, or a score after them."""
    end = 4 + count * stride
    flags = values[6:end:3] if stride == 3 else []
    return any(map(is_model_score, [*flags, *values[end:]]))


def all_end_in_scores(rows: Sequence[Row]) -> bool:
    """Whether one file's rows are predictions. An odd number in only some of them is more likely a fault."""
    return all(len(row.values) % 2 == 1 and 0 <= row.values[-1] <= 1 for row in rows)


def shape_of(row: Row, layout: str | None, scored: bool) -> Shape:
    """The box in shares of the image's sides. Raises ValueError for a row that fits no layout."""
    values, passed_over = row.values, None
    if len(values) > 5 and layout:
        values, passed_over = values[:4], layout
    elif _has_visibility_flags(values) and 2 in values[6::3]:
        values, passed_over = values[:4], "keypoints"
    elif len(values) == 6 and _is_track_id(row) and values[-1] >= 2 and 0 <= values[4] <= 1:
        values, passed_over = values[:4], "a score"
    elif len(values) > 4 and len(values) % 2 == 1 and (scored or _is_track_id(row)):
        values, passed_over = values[:-1], "a track id" if _is_track_id(row) else "a score"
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


def _is_track_id(row: Row) -> bool:
    return row.last_field.removeprefix("-").isdecimal() or (row.values[-1] > 1 and row.values[-1].is_integer())


def _is_rotated_box(row: Row) -> bool:
    """Whether it is four corners whose diagonals halve each other."""
    values = row.values
    return len(values) == 8 and all(
        abs(values[axis] + values[4 + axis] - values[2 + axis] - values[6 + axis]) <= _SLACK for axis in (0, 1)
    )


def _has_visibility_flags(values: list[float]) -> bool:
    return len(values) > 4 and (len(values) - 4) % 3 == 0 and set(values[6::3]) <= {0, 1, 2}


def _box_fits_image(values: list[float]) -> bool:
    return min(values[2:4]) > 0 and all(-_SLACK <= side <= 1 + _SLACK for side in from_centre(*values[:4]))


def _inside(point_xy: Sequence[float], values: list[float]) -> bool:
    x1, y1, x2, y2 = from_centre(*values[:4])
    return x1 - _SLACK <= point_xy[0] <= x2 + _SLACK and y1 - _SLACK <= point_xy[1] <= y2 + _SLACK


def _keypoints_inside(values: list[float], count: int, stride: int) -> int:
    """A keypoint is `stride` numbers, which begin with x and y. One that is not seen lies at 0, 0, and counts too."""
    points = [values[start : start + 2] for start in range(4, 4 + count * stride, stride)]
    return sum(_inside(point, values) or not any(point) for point in points)
