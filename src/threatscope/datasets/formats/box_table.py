"""CSV and TSV: a table with a row for each box. A row with an image's name and no box marks a clean image."""

import re
from collections.abc import Iterable

from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.formats.file_tree import FileTree, split_of_file
from threatscope.datasets.formats.labels import MAX_RELATIVE_COORDINATE, Box, ImageLabels, Labels
from threatscope.datasets.formats.shapes import from_centre, from_xywh
from threatscope.datasets.formats.sheets import HEADINGS, SUFFIXES, Sheet, open_sheet
from threatscope.datasets.formats.values import declared_size, is_model_score, parse_numbers

_NOTHING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_CLEAN = _NOTHING | {"clean", "background", "negative"}
_SCORE_HEADING = re.compile(r"((det|detection|pred|model|box)_)?(score|conf|confidence|prob|probability)(_score)?")


def _box_sheets(tree: FileTree) -> list[Sheet]:
    """Return the tables that have a column of images and a column for a box's x."""
    sheets = []
    for file in tree.files_with_suffix(*SUFFIXES):
        for x_column in ("x1", "cx", "x"):
            if sheet := open_sheet(tree, file, ["image", x_column]):
                sheets.append(sheet)
                break
    return sheets


def recognises(tree: FileTree) -> bool:
    """Return whether the folder has a table of boxes."""
    return bool(_box_sheets(tree))


def read(tree: FileTree) -> Labels:
    """Read every table of boxes in the folder."""
    labels = Labels(tree)
    for sheet in _box_sheets(tree):
        labels.used_files.add(sheet.file)
        _read_sheet(labels, sheet)
    if tree.files_named("images.meta"):
        labels.warn_of_lossy_export("Open Images")
    return labels


def _box_columns(sheet: Sheet) -> list[str]:
    """Return the four columns that place a box. Raises ThreatscopeError if they, or the class, are missing."""
    options = [["x1", "y1", "x2", "y2"]]
    for position in (["x1", "y1"], ["cx", "cy"]):
        options += [[*position, "box_width", "box_height"], [*position, "width", "height"]]
    box_columns = next((option for option in options if set(option) <= set(sheet.columns)), None)
    if box_columns and "class" in sheet.columns:
        return box_columns
    if box_columns:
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
    """Add one table's images and boxes to `labels`. A row with an image and no box marks that image as labelled."""
    file = sheet.file
    box_columns = _box_columns(sheet)
    rows = list(sheet.rows())
    remove_thousands = _thousands_remover(sheet, (row[column] for _, row in rows for column in box_columns))
    if "width" in box_columns or "image_width" in sheet.columns:
        size_columns = ("image_width", "image_height")
    else:
        size_columns = ("width", "height")
    score_column = _score_column(sheet, [row for _, row in rows])
    images: dict[str, str | None] = {}
    boxes: list[tuple[ImageLabels, Box]] = []
    for line, row in rows:
        cells = [row[column].translate(remove_thousands) for column in box_columns]
        if not row["image"]:
            if any(map(str.isdigit, "".join(cells))):  # Otherwise it is a note, or a row of units.
                labels.report_bad_label(file, "the row names no image. Fill it in on every row.", None, line)
            continue
        if row["image"] not in images:
            images[row["image"]] = labels.find_image(file, row["image"], line)
        image = images[row["image"]]
        if image is None:
            continue
        entry = labels.entries[image]
        entry.labelled = True
        entry.declared_wh = declared_size(*(row.get(column) for column in size_columns))
        labels.put_in_split(image, None if row.get("split") else split_of_file(file), file)
        labels.add_columns(image, {name: value for name, value in row.items() if name not in HEADINGS}, file, line)
        if row["class"].lower() in _CLEAN and all(cell.lower() in _NOTHING | {"0"} for cell in cells):
            continue
        try:
            if not row["class"]:
                raise ValueError("the box has no class")
            predicted = score_column is not None and row[score_column].lower() not in _NOTHING
            xyxy = _corners(parse_numbers(cells), box_columns)
            boxes.append((entry, Box(row["class"], xyxy, file, line, predicted=predicted)))
        except ValueError as error:
            labels.report_bad_label(file, f"{error}. Correct the row.", image, line)
    if any(re.search("[1-9]", row.get("rotation", "")) for _, row in rows):
        message = (
            "its `rotation` column is not applied, because a table does not say about which point a box turns. "
            "If the boxes are rotated, give the upright boxes around them, or export as COCO."
        )
        labels.report("lossy-export", "warning", file, message)
    # Only the table as a whole shows whether it is in pixels or in shares of the images.
    relative = all(max(box.xyxy) <= MAX_RELATIVE_COORDINATE for _, box in boxes)
    for entry, box in boxes:
        entry.boxes.append(box._replace(relative=relative))


def _score_column(sheet: Sheet, rows: list[dict[str, str]]) -> str | None:
    """Return the column of a model's scores, in shares or in percent, if there is one.

    A column of ones does not count, because Open Images gives people's boxes a confidence of 1.
    """
    for column in filter(_SCORE_HEADING.fullmatch, sheet.columns):
        if any(is_model_score(row[column]) or re.fullmatch(r"[1-9]\d([.,]\d+)? ?%?", row[column]) for row in rows):
            return column
    return None


def _corners(values: list[float], box_columns: list[str]) -> list[float]:
    if box_columns[2] == "x2":
        return values
    return from_centre(*values) if box_columns[0] == "cx" else from_xywh(values)


def _thousands_remover(sheet: Sheet, cells: Iterable[str]) -> dict[int, int | None]:
    """Return a table for `str.translate` that deletes the thousands separators in the coordinates `cells`.

    Only the other cells can tell whether 1,200 is over a thousand. Raises ThreatscopeError if they do not.
    """
    with_mark = [cell for cell in cells if re.search(r"\d[.,]\d", cell)]
    ambiguous = [cell for cell in with_mark if re.fullmatch(r"[1-9]\d?[.,]\d{3}", cell)]
    decimal_marks = {re.findall("[.,]", cell)[-1] for cell in set(with_mark) - set(ambiguous)}
    if ambiguous and len(decimal_marks) != 1:
        raise ThreatscopeError(
            f"{sheet.tree.show(sheet.file)}: {ambiguous[0]} may have a thousands separator or three decimals. "
            "Save the coordinates with no thousands separator, or with two decimals."
        )
    separators = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
    for mark in {".", ","} - decimal_marks:
        # A stray 12,5 among 12.5 is no thousand, so the mark must always be followed by three digits.
        if not any(re.search(rf"[{mark}](?!\d{{3}}\b)", cell) for cell in with_mark):
            separators += mark
    return str.maketrans("", "", separators)
