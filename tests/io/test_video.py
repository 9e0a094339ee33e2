import io
import re
import struct
from contextlib import closing, suppress
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from threatscope.core.errors import ImageError
from threatscope.io.video import VideoWriter, read_frames

from image_files import PLAIN, saved


def video(rgb, container="mp4", codec="h264", count=3, display=None, pixel_aspect=None, sound_seconds=0, **options):
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as out:
        stream = out.add_stream(codec, 25, {"crf": "12"}, width=rgb.shape[1], height=len(rgb), bit_rate=2_000_000)
        sound = out.add_stream("aac", 8000, layout="mono") if sound_seconds else None
        if display:
            stream.set_display_rotation(*display)
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        for _ in range(count):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb))))
        out.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            out.mux([*sound.encode(silence), *sound.encode()])
    return file.getvalue()


def read(content):
    return list(read_frames(io.BytesIO(content)))


def shows_plain(rgb):
    return rgb.shape == PLAIN.shape and np.abs(rgb.astype(int) - PLAIN).mean() < 7


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_and_mirrored_as_its_matrix_says(turns, mirrored):
    stored = np.rot90(PLAIN[:, ::-1] if mirrored else PLAIN, -turns)
    assert [shows_plain(frame.rgb) for frame in read(video(stored, display=(90 * turns, mirrored)))] == [True] * 3


@pytest.mark.parametrize(("container", "turns"), [("mp4", 0), ("mp4", 1), ("matroska", 0), ("mpegts", 0)])
@pytest.mark.parametrize("pixel_aspect", [Fraction(2), Fraction(2, 3)])
def test_a_video_and_its_copy_have_square_pixels(container, turns, pixel_aspect):
    stored = np.rot90(PLAIN, -turns)
    stored = cv2.resize(stored, (int(stored.shape[1] / pixel_aspect), len(stored)), interpolation=cv2.INTER_AREA)
    shown = read(video(stored, container, display=(90,) if turns else None, pixel_aspect=pixel_aspect))
    assert shows_plain(shown[0].rgb)
    copy = io.BytesIO()
    with closing(VideoWriter(copy)) as writer:
        writer.write(shown[0])
    with av.open(io.BytesIO(copy.getvalue())) as opened:
        assert opened.streams.video[0].sample_aspect_ratio in (None, 1)
        assert shows_plain(next(opened.decode(video=0)).to_ndarray(format="rgb24"))


@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "h264"), ("matroska", "h264"), ("avi", "mpeg4"), ("avi", "h264"), ("flv", "h264")]
)
def test_sound_may_outlast_the_picture(container, codec):
    assert len(read(video(PLAIN, container, codec, count=10, sound_seconds=2))) == 10


def test_an_avi_that_lacks_a_few_frames_is_refused():
    content = video(PLAIN, "avi", "mpeg4", count=20)
    chunks = [match.start() for match in re.finditer(b"00dc", content[: content.index(b"idx1")])]
    with pytest.raises(ImageError, match=r"should last 0\.8 s"):
        read(content[: chunks[-3]])


def test_a_picture_that_ends_before_it_should_is_refused_though_the_sound_goes_on():
    content = video(PLAIN, "matroska", count=10, sound_seconds=2)
    longer, changes = re.subn(rb"00:00:00\.\d{3}", b"00:00:01.900", content)
    assert changes == 1
    with pytest.raises(ImageError, match=r"should last 1\.9 s"):
        read(longer)


def test_pixels_so_wide_that_a_frame_passes_the_limit_are_refused():
    content = video(np.zeros((1024, 1024, 3), np.uint8), count=1, pixel_aspect=Fraction(2))
    with pytest.raises(ImageError, match="over the limit"):
        read(content.replace(b"pasp" + struct.pack(">II", 2, 1), b"pasp" + struct.pack(">II", 200, 1)))


CODECS = {"mp4": "h264", "matroska": "h264", "flv": "h264", "mpegts": "h264", "avi": "mpeg4", "asf": "wmv2"}


@pytest.mark.parametrize("second", CODECS)
@pytest.mark.parametrize("first", CODECS)
def test_a_video_that_follows_another_is_read_or_refused(first, second):
    content = video(PLAIN, first, CODECS[first]) + video(PLAIN, second, CODECS[second])
    with suppress(ImageError):
        assert len(read(content)) == 6


@pytest.mark.parametrize("container", CODECS)
def test_a_picture_that_follows_a_video_is_refused(container):
    with pytest.raises(ImageError):
        read(video(PLAIN, container, CODECS[container]) + saved(PLAIN, "JPEG"))


@pytest.mark.parametrize("container", ["mp4", "avi", "asf"])
@pytest.mark.parametrize(
    "trailer",
    [b"recorded at lane 7", bytes(5000), b"\0\0\0\x0cSEFT1234", np.random.default_rng(0).bytes(1 << 18)],
    ids=["text", "padding", "box", "noise"],
)
def test_a_makers_trailer_is_passed_over(container, trailer):
    assert len(read(video(PLAIN, container, CODECS[container]) + trailer)) == 3


@pytest.mark.parametrize("kept_bytes", [0, 3, 8, 30])
def test_an_mp4_that_loses_its_last_fragment_is_refused(kept_bytes):
    content = video(PLAIN, count=6, movflags="frag_every_frame+empty_moov")
    assert len(read(content)) == len(read(content[: content.rindex(b"mfra") - 4])) == 6
    kept = content[: content.rindex(b"moof") - 4 + kept_bytes]
    with pytest.raises(ImageError, match="damaged"):
        read(kept.ljust(len(content), b"\0"))
    if kept_bytes:
        with pytest.raises(ImageError, match="damaged"):
            read(kept)


@pytest.mark.parametrize("container", CODECS)
@pytest.mark.parametrize("share", [0.4, 0.6, 0.8])
def test_a_video_that_ends_in_zeros_is_refused(container, share):
    content = video(PLAIN, container, CODECS[container], count=20)
    with pytest.raises(ImageError):
        read(content[: int(share * len(content))].ljust(len(content), b"\0"))


def test_a_stream_without_a_container_is_called_unsupported():
    with pytest.raises(ImageError, match="unsupported"):
        read(video(PLAIN, "h264"))
