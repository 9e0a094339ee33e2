"""A form is one whole file, or it is refused."""

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from threatscope.serving.http.forms import read_form_files

TYPE = "multipart/form-data; boundary=edge"
END = b"--edge--\r\n"


def part(disposition='name="file"; filename="bag.png"', content=b"pixels"):
    return f"--edge\r\nContent-Disposition: form-data; {disposition}\r\n\r\n".encode() + content + b"\r\n"


def refusal(body, content_type=TYPE):
    with pytest.raises(HTTPException) as caught:
        read_form_files(body, content_type)
    assert caught.value.status_code == 400
    return caught.value.detail


NEAR_BOUNDARIES = st.lists(st.binary(max_size=9) | st.sampled_from([b"\r\n", b"--", b"\r\n--edg", b"x--edge--"]))


@given(NEAR_BOUNDARIES.map(b"".join), st.text("ab é包;=.", min_size=1))
def test_what_a_client_library_encodes_comes_back_whole(content, name):
    request = httpx.Request("POST", "http://localhost", headers={"Content-Type": TYPE}, files={"any": (name, content)})
    assert read_form_files(request.read(), TYPE) == [(name, content)]


@given(st.lists(st.tuples(st.text("ab é包;=.", min_size=1), NEAR_BOUNDARIES.map(b"".join)), min_size=1, max_size=3))
def test_the_views_of_a_unit_come_back_whole_and_in_order(files):
    parts = [("file", file) for file in files]
    request = httpx.Request("POST", "http://localhost", headers={"Content-Type": TYPE}, files=parts)
    assert read_form_files(request.read(), TYPE, most=3) == files


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b"\r\n" + part() + END + b"\r\n", TYPE),
        (part() + END.strip(), TYPE),
        (part("name=file; filename=bag.png; filename*=utf-8''bag.png") + END, 'Multipart/Form-Data; Boundary="edge"'),
        (part().replace(b"Content-Disposition", b"X-Other: 1\r\ncontent-disposition") + END, TYPE),
    ],
)
def test_the_ways_of_other_clients_are_read(body, content_type):
    assert read_form_files(body, content_type) == [("bag.png", b"pixels")]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (part() + part() + END, "second part"),
        (part() + part('name="other"') + END, "second part"),
        (part('name="source"', b"lane") + part() + END, "second part"),
        (part() + part('name="other"; filename=""', b"") + END, "second part"),
        (part() + b"--edge\r\n\r\nmore pixels\r\n" + END, "second part"),
        (part() + part()[:-4], "second part"),
        (part('name="file"') + END, "a file name"),
        (part('name="file"; filename=""') + END, "a file name"),
        (part('filename="bag.png"') + END, "a name"),
        (b"--edge\r\n\r\npixels\r\n" + END, "a name"),
        (END, "empty"),
        (part() + END + part() + END, "after its last boundary"),
        (part() + END + b"more pixels", "after its last boundary"),
        (b"more pixels\r\n" + part() + END, "does not begin"),
        (b"--edge!" + part() + END, "not valid"),
    ],
)
def test_anything_but_one_named_file_is_refused(body, said):
    assert said in refusal(body)


def test_a_form_that_is_cut_anywhere_is_refused():
    body = part() + END.strip()
    for length in range(len(body)):
        assert refusal(body[:length])


@pytest.mark.parametrize("content_type", ["multipart/form-data", "multipart/mixed; boundary=edge"])
def test_another_kind_of_multipart_is_refused(content_type):
    assert "must be multipart/form-data" in refusal(part() + END, content_type)
