"""Reads tables as spreadsheets save them: any separator, a title above the header, empty rows, headings in any case."""

import csv
import io
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from threatscope.config.names import attribute_name
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.labels import Labels

SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 50

# Our name for a column, and what tables call it, the surest first. Spaces, case and units in brackets do not count.
HEADINGS = {
    "image": "filename imagename imagepath filepath imagefile image file path img imgname imgpath imageid frame name",
    "class": "class classname label labelname category categoryname object type classid categoryid name",
    "x1": "xmin x1 left minx bboxx bboxxmin bboxleft xtl",
    "y1": "ymin y1 top miny bboxy bboxymin bboxtop ytl",
    "x2": "xmax x2 right maxx bboxxmax xbr",
    "y2": "ymax y2 bottom maxy bboxymax ybr",
    "cx": "xcenter xcentre centerx centrex cx xc",
    "cy": "ycenter ycentre centery centrey cy yc",
    "box_width": "bboxwidth boxwidth bboxw",
    "box_height": "bboxheight boxheight bboxh",
    "image_width": "imagewidth imgwidth",
    "image_height": "imageheight imgheight",
    "width": "width w",
    "height": "height h",
}


@dataclass(frozen=True)
class Sheet:
    """A table whose header was found. `header` has its headings as written, and `columns` our names for them."""

    tree: FileTree
    file: str
    separator: str
    header: list[str]
    columns: list[str]
    header_line: int

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row's line number, and its cells by our names for the columns."""
        twice = sorted({name for name in self.columns if name and self.columns.count(name) > 1})
        if twice:
            raise ThreatscopeError(
                f"{self.tree.show(self.file)} has two columns called {format_list(twice)}. Rename one."
            )
        reader = _reader(self.tree.read_text(self.file), self.separator)
        try:
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                if reader.line_num <= self.header_line or not any(cells) or cells == self.header:
                    continue
                if any(cells[len(self.columns) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(self.columns)} headings")
                if not (cells[0].startswith("#") and not any(cells[1:])):
                    yield (
                        reader.line_num,
                        dict.fromkeys(self.columns, "") | dict(zip(self.columns, cells, strict=False)),
                    )
        except csv.Error as error:
            raise ThreatscopeError(
                f"{self.tree.show(self.file)}, line {reader.line_num}: {error}. Check its quotes and separators."
            ) from None


def open_sheet(tree: FileTree, file: str, needs: Sequence[str]) -> Sheet | None:
    """Return the table in `file`, or None unless one of its first rows is a header with the columns that it `needs`."""
    top = tree.read_text(file, 1 << 16)
    candidates = []
    for separator in _SEPARATORS:
        reader = _reader(top, separator, strict=False)
        for row in islice(reader, _MOST_TITLE_ROWS):
            header = [cell.strip() for cell in row]
            columns = _columns(header)
            if set(needs) <= set(columns):
                candidates.append(Sheet(tree, file, separator, header, columns, reader.line_num))
    # A title may hold a heading's word by chance, but it is narrower than the header.
    return max(candidates, key=lambda sheet: sum(map(bool, sheet.columns)), default=None)


def attach_side_table(labels: Labels, file: str) -> None:
    """Give the images the columns of a side table, which describes images and has no boxes."""
    sheet = open_sheet(labels.tree, file, ["image"])
    if sheet is None:
        raise ThreatscopeError(f"{labels.tree.show(file)} has no column of image names. Call that column filename.")
    labels.used_files.add(os.path.relpath(labels.tree.root / file, labels.tree.root))
    for line, row in sheet.rows():
        if row["image"] and (image := labels.find_image(file, row["image"], line)):
            # A side table has no boxes, so its `category` or `type` is just that.
            cells = {
                attribute_name(heading): row[column]
                for heading, column in zip(sheet.header, sheet.columns, strict=True)
            }
            labels.add_columns(image, cells, file, line)


def _reader(text: str, separator: str, strict: bool = True) -> "csv._reader":  # type: ignore[name-defined]
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)


def _columns(header: list[str]) -> list[str]:
    """Return our name for each column: its key in HEADINGS if it has one, or else its normalised heading."""
    columns = [attribute_name(heading) for heading in header]
    # Without units in brackets, spaces and punctuation.
    bare = [attribute_name(re.sub(r"[(\[].*", "", heading)).replace("_", "") for heading in header]
    if {"w", "h", "width", "height"} <= set(bare):  # Then the long pair is the image's.
        bare = [{"w": "boxwidth", "h": "boxheight"}.get(heading, heading) for heading in bare]
    for column, synonyms in HEADINGS.items():
        best_synonym = next((synonym for synonym in synonyms.split() if synonym in bare), None)
        for index, heading in enumerate(bare):
            if heading == best_synonym:
                columns[index] = column
                bare[index] = ""  # A heading serves one column only.
    return columns
