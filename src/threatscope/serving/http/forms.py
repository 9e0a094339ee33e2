"""Takes the files out of a multipart form.

A form with anything beside those files is refused, because the answer would pass for a decision on all of it.
"""

import re
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.exceptions import HTTPException


def read_form_files(body: bytes, content_type: str, most: int = 1) -> list[tuple[str, bytes]]:
    """Return the name and the content of each file in a multipart body.

    Raises a 400 unless the body is made of whole files, from one to `most` of them.
    """
    media_type, options = parse_options_header(content_type)
    boundary = options.get(b"boundary")
    if media_type.strip() != b"multipart/form-data" or not boundary:
        raise HTTPException(400, "a form must be multipart/form-data, with a boundary")
    # The parser passes over whatever lies before the first boundary or after the last, even another image.
    if not re.match(rb"\s*--" + re.escape(boundary), body):
        raise HTTPException(400, "the form does not begin with its boundary")
    form = _Form(body, boundary, most)
    if not form.is_complete:
        raise HTTPException(400, "the form is empty or cut short; send it again")
    closing = b"\r\n--" + boundary + b"--"
    if not re.compile(rb"\s*").fullmatch(body, body.find(closing) + len(closing)):
        raise HTTPException(400, "the form goes on after its last boundary")
    return [(_file_name(part), b"".join(part.pieces)) for part in form.parts]


@dataclass
class _Part:
    """One part of a form: its Content-Disposition header, and the pieces of its data."""

    disposition: bytes = b""
    pieces: list[memoryview] = field(default_factory=list)


def _file_name(part: _Part) -> str:
    _, names = parse_options_header(part.disposition)
    if not names.get(b"name") or not names.get(b"filename"):
        raise HTTPException(400, "the form's part needs a name and a file name, as `curl -F file=@bag.png` gives it")
    return names[b"filename"].decode(errors="replace")


class _Form:
    """The parts of a form. More than `most` raise a 400."""

    def __init__(self, body: bytes, boundary: bytes, most: int) -> None:
        self.parts: list[_Part] = []
        self.is_complete = False
        self._most = most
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
        if len(self.parts) == self._most == 1:
            remedy = "send `source` in the URL, and the views of one bag to /scan/unit"
            raise HTTPException(400, f"the form has a second part; {remedy}")
        if len(self.parts) == self._most:
            raise HTTPException(400, f"the form has more than {self._most} parts")
        self.parts.append(_Part())

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name = data[start:end].lower()

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header_name == b"content-disposition":
            self.parts[-1].disposition = data[start:end]

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self.parts[-1].pieces.append(memoryview(data)[start:end])

    def _on_end(self) -> None:
        self.is_complete = bool(self.parts)
