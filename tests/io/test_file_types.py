import gzip
import io
import wave
import zipfile

import av
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from threatscope.io.file_types import sniff

from builders import encoded, picture


@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "TIFF", "BMP", "WEBP", "GIF", "AVIF", "PPM", "JPEG2000", "QOI"])
def test_what_pillow_writes_is_an_image(kind):
    assert sniff(encoded(picture(0, (16, 16)), kind)) == "image"


@pytest.mark.parametrize("kind", ["TGA", "PCX", "SGI", "DDS", "ICO"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_an_image_that_cannot_be_decoded_is_an_image(kind, mode):
    assert sniff(encoded(picture(0, (16, 16)).convert(mode), kind)) == "image"


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("bigtiff", [False, True])
def test_every_layout_of_tiff_is_an_image(byteorder, bigtiff):
    tifffile.imwrite(file := io.BytesIO(), np.zeros((4, 4), np.uint16), byteorder=byteorder, bigtiff=bigtiff)
    assert sniff(file.getvalue()) == "image"


@pytest.mark.parametrize(
    "content",
    [bytes(128) + b"DICM", b"P5\n# a lane\n4 4\n255\n", b"P5 4 # wide\n4 255 ", b"P2\n#" + b"x" * 2000 + b"\n4 4\n9\n"],
)
def test_headers_that_pillow_does_not_write_are_images(content):
    assert sniff(content) == "image"


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *((name, "h264") for name in ("mp4", "mov", "3gp", "matroska", "mpegts", "flv", "h264")),
        *((name, "mpeg4") for name in ("avi", "asf")),
        ("mpeg", "mpeg2video"),
        ("mpeg2video", "mpeg2video"),
    ],
)
def test_what_ffmpeg_writes_is_a_video(container, codec):
    with av.open(content := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, 25, width=32, height=32)
        file.mux(stream.encode(av.VideoFrame.from_image(picture(0, (32, 32)))))
        file.mux(stream.encode())
    assert sniff(content.getvalue()) == "video"


def test_archives_documents_and_sound_are_neither():
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("a.png", encoded(picture(0)))
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
    texts = [b"", b"BMW,2\n" * 9, b"P1 is the first lane", b"G" * 2000, b"0 0.5 0.5 0.1 0.1\n", b"the free lanes"]
    files = [archive.getvalue(), sound.getvalue(), encoded(picture(0), "PDF"), gzip.compress(b"x"), *texts]
    assert [sniff(content) for content in files] == [None] * len(files)


@given(st.binary(max_size=2000), st.sampled_from(["JPEG", "PNG", "BMP", "GIF", "TIFF"]))
def test_an_image_is_known_whatever_follows_its_header(rest, kind):
    assert sniff(encoded(picture(0, (8, 8)), kind)[:20] + rest) == "image"
