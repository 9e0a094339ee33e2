"""A table with a row for each box. A row with an image's name and no box says that the image is clean."""

import re
from collections.abc import Iterable

from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.formats.file_tree import FileTree, split_of_file
from threatscope.datasets.formats.labels import Box, Labels, declared_size, is_model_score, parse_numbers
from threatscope.datasets.formats.shapes import from_centre, from_xywh
from threatscope.datasets.formats.sheets import HEADINGS, SUFFIXES, Sheet, open_sheet

_NOTHING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_CLEAN = _NOTHING | {"clean", "background", "negative"}
_SCORE_HEADING = re.compile(r"((det|detection|pred|model|box)_)?(score|conf|confidence|prob|probability)(_score)?")


def _sheets(tree: FileTree) -> list[Sheet]:
    opened = (
        next(filter(None, (open_sheet(tree, file, ["image", x]) for x in ("x1", "cx", "x"))), None)
        for file in tree.ending(*SUFFIXES)
    )
    return [sheet for sheet in opened if sheet]


def recognises(tree: FileTree) -> bool:
    return bool(_sheets(tree))


def read(tree: FileTree) -> Labels:
    labels = Labels(tree)
    for sheet in _sheets(tree):
        labels.used.add(sheet.file)
        _read_sheet(labels, sheet)
    if tree.called("images.meta"):
        labels.warn_of_lossy_export("Open Images")
    return labels


def _layout(sheet: Sheet) -> list[str]:
    """The four columns that place a box."""
    options = [["x1", "y1", "x2", "y2"]]
    options += [
        [*at, *size]
        for at in (("x1", "y1"), ("cx", "cy"))
        for size in (("box_width", "box_height"), ("width", "height"))
    ]
    layout = next((option for option in options if set(option) <= set(sheet.columns)), None)
    if layout and "class" in sheet.columns:
        return layout
    if layout:
        problem = "has no column of classes. Add one called class."
    elif "x" in sheet.columns:
        problem = (
            "has x and y, which may be a box's corner or its centre. Call them left and top, or x_center and y_center."
        )
    else:
        problem = (
            "needs xmin, ymin, xmax and ymax; or left, top, width and height; or x_center, y_center, width and height."
        )
    raise ThreatscopeError(f"{sheet.tree.show(sheet.file)} {problem}")


def _read_sheet(labels: Labels, sheet: Sheet) -> None:
    layout, file = _layout(sheet), sheet.file
    rows = list(sheet.rows())
    ungrouped = _without_thousands(sheet, (row[column] for _, row in rows for column in layout))
    size_columns = (
        ("image_width", "image_height") if "width" in layout or "image_width" in sheet.columns else ("width", "height")
    )
    score_column = _score_column(sheet, [row for _, row in rows])
    images: dict[str, str | None] = {}
    boxes = []
    for line, row in rows:
        cells = [row[column].translate(ungrouped) for column in layout]
        if not row["image"]:
            if any(map(str.isdigit, "".join(cells))):  # Otherwise it is a note, or a row of units.
                labels.bad(file, "the row names no image. Fill it in on every row.", None, line)
            continue
        if row["image"] not in images:
            images[row["image"]] = labels.locate(file, row["image"], line)
        if (image := images[row["image"]]) is None:
            continue
        entry = labels.entries[image]
        entry.labelled = True
        entry.declared_wh = declared_size(*(row.get(column) for column in size_columns))
        labels.put_in_split(image, None if row.get("split") else split_of_file(file), file)
        labels.describe(image, {name: value for name, value in row.items() if name not in HEADINGS}, file, line)
        if row["class"].lower() in _CLEAN and all(cell.lower() in _NOTHING | {"0"} for cell in cells):
            continue
        try:
            if not row["class"]:
                raise ValueError("the box has no class")
            predicted = score_column is not None and row[score_column].lower() not in _NOTHING
            boxes.append(
                (entry, Box(row["class"], _corners(parse_numbers(cells), layout), file, line, predicted=predicted))
            )
        except ValueError as error:
            labels.bad(file, f"{error}. Correct the row.", image, line)
    if any(re.search("[1-9]", row.get("rotation", "")) for _, row in rows):
        message = (
            "its `rotation` column is not applied, because a table does not say about which point a box turns. "
            "If the boxes are rotated, give the upright boxes around them, or export as COCO."
        )
        labels.report("lossy-export", "warning", file, message)
    relative = all(max(box.xyxy) <= 1.5 for _, box in boxes)
    for entry, box in boxes:
        entry.boxes.append(box._replace(relative=relative))


def _score_column(sheet: Sheet, rows: list[dict[str, str]]) -> str | None:
    """The column of a model's scores, as shares or in percent. Open Images gives people's boxes a confidence of 1."""
    for column in filter(_SCORE_HEADING.fullmatch, sheet.columns):
        if any(is_model_score(row[column]) or re.fullmatch(r"[1-9]\d([.,]\d+)? ?%?", row[column]) for row in rows):
            return column
    return None


def _corners(values: list[float], layout: list[str]) -> list[float]:
    if layout[2] == "x2":
        return values
    return from_centre(*values) if layout[0] == "cx" else from_xywh(values)


def _without_thousands(sheet: Sheet, cells: Iterable[str]) -> dict[int, int | None]:
    """A translation that deletes the table's thousands separator. Only other cells can tell what 1,200 means."""
    marked = [cell for cell in cells if re.search(r"\d[.,]\d", cell)]
    unclear = [cell for cell in marked if re.fullmatch(r"[1-9]\d?[.,]\d{3}", cell)]
    decimal = {re.findall("[.,]", cell)[-1] for cell in set(marked) - set(unclear)}
    if unclear and len(decimal) != 1:
        raise ThreatscopeError(
            f"{sheet.tree.show(sheet.file)}: {unclear[0]} may have a thousands separator or three decimals. "
            "Save the coordinates with no thousands separator, or with two decimals."
        )
    # A stray 12,5 among 12.5 is no thousand, so the other mark must always be followed by three digits.
    other = [
        mark for mark in {".", ","} - decimal if not any(re.search(rf"[{mark}](?!\d{{3}}\b)", cell) for cell in marked)
    ]
    return str.maketrans("", "", " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}" + "".join(other))
