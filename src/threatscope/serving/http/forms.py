"""Takes the one file out of a multipart form.

A form with anything beside that file is refused, because the answer would pass for a decision on all of it.
"""

import re

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.exceptions import HTTPException


def read_form_file(body: bytes, content_type: str) -> tuple[str, bytes]:
    """Return the name and the content of the file in a multipart body. Raises a 400 unless it is one whole file."""
    media_type, options = parse_options_header(content_type)
    boundary = options.get(b"boundary")
    if media_type.strip() != b"multipart/form-data" or not boundary:
        raise HTTPException(400, "a form must be multipart/form-data, with a boundary")
    # The parser passes over whatever lies before the first boundary or after the last, even another image.
    if not re.match(rb"\s*--" + re.escape(boundary), body):
        raise HTTPException(400, "the form does not begin with its boundary")
    part = _OnlyPart(body, boundary)
    if not part.is_complete:
        raise HTTPException(400, "the form is empty or cut short; send it again with one image")
    closing = b"\r\n--" + boundary + b"--"
    if not re.compile(rb"\s*").fullmatch(body, body.find(closing) + len(closing)):
        raise HTTPException(400, "the form goes on after its last boundary; send one image a request")

    _, names = parse_options_header(part.disposition)
    if not names.get(b"name") or not names.get(b"filename"):
        raise HTTPException(400, "the form's part needs a name and a file name, as `curl -F file=@bag.png` gives it")
    return names[b"filename"].decode(errors="replace"), b"".join(part.pieces)


class _OnlyPart:
    """The one part of a form: its Content-Disposition header and the pieces of its data. A second part raises a 400."""

    def __init__(self, body: bytes, boundary: bytes) -> None:
        self.pieces: list[memoryview] = []
        self.disposition = b""
        self.is_complete = False
        self._has_begun = False
        self._header_name = b""
        try:
            MultipartParser(
                boundary,
                {
                    "on_part_begin": self._on_part_begin,
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_part_data": self._on_data,
                    "on_end": self._on_end,
                },
            ).write(body)
        except FormParserError:
            raise HTTPException(400, "the body is not valid multipart/form-data") from None

    def _on_part_begin(self) -> None:
        if self._has_begun:
            raise HTTPException(400, "the form has a second part; send one image a request, and `source` in the URL")
        self._has_begun = True

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name = data[start:end].lower()

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header_name == b"content-disposition":
            self.disposition = data[start:end]

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self.pieces.append(memoryview(data)[start:end])

    def _on_end(self) -> None:
        self.is_complete = self._has_begun
