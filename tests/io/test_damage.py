import io
import re
import shutil
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from threatscope import Detector
from threatscope.core.errors import ImageError
from threatscope.core.files import read_json, write_json
from threatscope.io.images import decode, memory_needed

from image_files import ENCODINGS, PLAIN, deep, grey, png, png_chunk, saved, tiff

# Without its margin. Where zero is white, zeros that start in a white margin are no sign of damage.
BAG = np.ascontiguousarray(PLAIN[8:88, 8:120])


def cut(file, kept):
    return file[: int(len(file) * kept)]


def zeroed(file, kept):
    return cut(file, kept).ljust(len(file), b"\0")


def is_refused_or_whole(file, whole):
    try:
        return np.array_equal(decode(file), decode(whole))
    except ImageError:
        return True


@pytest.mark.parametrize("damage", [cut, zeroed])
@pytest.mark.parametrize("name", ENCODINGS)
def test_a_lost_tail_is_refused(name, damage):
    whole = ENCODINGS[name].save(BAG)
    shares = [0.19, 0.27, 0.37, 0.5, 0.61, 0.75, 0.85]
    assert [kept for kept in shares if not is_refused_or_whole(damage(whole, kept), whole)] == []


@pytest.mark.parametrize("name", ["jpeg", "png", "tiff-lzw", "tiff-packbits", "tiff-16-deflate", "webp", "avif"])
def test_a_lost_block_in_compressed_data_is_refused(name):
    file = ENCODINGS[name].save(PLAIN)
    middle = len(file) // 2
    with pytest.raises(ImageError, match="damaged"):
        decode(file[:middle] + bytes(512) + file[middle + 512 :])


@pytest.mark.parametrize("name", ["tiff", "tiff-16-planar", "bmp", "ppm"])
def test_a_lost_tail_is_noticed_in_a_body_on_black(name):
    rows, columns = np.indices(PLAIN.shape[:2])
    body = PLAIN * (np.hypot((rows - 48) / 44, (columns - 64) / 25) < 1)[..., None]
    whole = ENCODINGS[name].save(body)
    assert np.array_equal(decode(whole), body)
    for kept in (0.21, 0.5, 0.55, 0.77):
        with pytest.raises(ImageError, match="ends in zeros"):
            decode(zeroed(whole, kept))


def test_a_png_with_too_few_rows_is_refused():
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in PLAIN[:30]))
    with pytest.raises(ImageError, match="damaged"):
        decode(png(PLAIN)[:33] + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b""))


def test_a_progressive_jpeg_without_its_last_scans_is_refused():
    file = ENCODINGS["jpeg-progressive"].save(PLAIN)
    for scan in list(re.finditer(b"\xff\xda", file))[1:]:
        with pytest.raises(ImageError, match="damaged"):
            decode(file[: scan.start()] + b"\xff\xd9")


def test_libjpeg_names_lost_data_in_the_words_that_we_look_for(monkeypatch):
    """FFmpeg's check would hide a change of wording here, but it misses some damage in real scans."""
    monkeypatch.setattr("threatscope.io.formats.jpeg._check_with_ffmpeg", lambda _: None)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8))
    for options in ({}, {"progressive": True}, {"restart_marker_rows": 1}):
        file = io.BytesIO()
        noise.save(file, "JPEG", **options)
        content = file.getvalue()
        with pytest.raises(ImageError, match="Corrupt JPEG data"):
            decode(content[:-900] + content[-300:])


def test_a_tiff_with_an_unwritten_strip_is_refused():
    file = tiff(PLAIN, rowsperstrip=48)
    lengths = struct.pack("<2H", PLAIN.size // 2, PLAIN.size // 2)
    assert file.count(lengths) == 1
    with pytest.raises(ImageError, match="missing"):
        decode(file.replace(lengths, lengths[:2] + bytes(2)))


@pytest.mark.parametrize(
    "name", ["tiff", "tiff-tiles", "tiff-16-planar", "bmp", "ppm", "webp", "webp-lossless", "avif"]
)
def test_black_backgrounds_borders_and_flat_pictures_are_no_damage(name):
    bars = np.pad(PLAIN, [(40, 40), (0, 0), (0, 0)])
    framed = np.pad(PLAIN, [(40, 40), (20, 20), (0, 0)])
    on_black = np.where(grey(PLAIN)[..., None] < 99, PLAIN + 150, 0).astype(np.uint8)
    mostly_flat = np.pad(PLAIN, [(0, 600), (0, 600), (0, 0)], constant_values=255)
    for rgb in (bars, framed, on_black, mostly_flat, np.zeros_like(mostly_flat)):
        encoding = ENCODINGS[name]
        assert encoding.error(decode(encoding.save(rgb)), rgb) <= encoding.tolerance


@settings(max_examples=300)
@given(st.sampled_from(sorted(ENCODINGS)), st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), max_size=4))
def test_a_garbled_header_gives_pixels_or_an_image_error(name, changes):
    file = bytearray(ENCODINGS[name].save(PLAIN[32:64, 48:80]))
    for position, value in changes:
        file[position % len(file)] = value
    if memory_needed(bytes(file)) > 1 << 26:
        return
    try:
        pixels = decode(bytes(file))
    except ImageError:
        return
    assert pixels.dtype == np.uint8
    assert pixels.shape[2:] in ((), (3,))


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained.model("gema").bundle)


@pytest.fixture(scope="module")
def armed_and_clean(trained, detector):
    """The bag on which the model alarms most surely, and one that it clears."""
    results = detector.scan(sorted((trained.raw("xray") / "images").iterdir())[:40])
    armed = max(results, key=lambda result: result.score)
    clean = next(result for result in results if result.decision == "clear")
    assert armed.decision == "alarm"
    return detector.decode(armed.source), detector.decode(clean.source)


@settings(max_examples=200)
@given(
    name=st.sampled_from([name for name, encoding in ENCODINGS.items() if not encoding.is_grey]),
    fate=st.sampled_from(["whole", "cut", "zeroed", "second"]),
    kept=st.floats(0.02, 0.98),
)
def test_a_threat_is_never_clear_however_it_is_saved(detector, armed_and_clean, name, fate, kept):
    armed, clean = armed_and_clean
    whole = ENCODINGS[name].save(armed)
    file = {
        "whole": whole,
        "cut": cut(whole, kept),
        "zeroed": zeroed(whole, kept),
        "second": saved(clean, "JPEG") + whole,
    }[fate]
    (result,) = detector.scan(file)
    assert result.decision in (("alarm", "review") if fate == "whole" else ("alarm", "review", "error"))
    if fate == "whole":
        assert ENCODINGS[name].error(detector.decode(file), armed) <= ENCODINGS[name].tolerance


def test_a_bundle_refuses_what_its_window_clips_and_scoring_still_counts_it(trained, armed_and_clean, tmp_path):
    shutil.copytree(trained.model("gema").bundle, tmp_path, dirs_exist_ok=True)
    manifest = read_json(tmp_path / "bundle.json")
    manifest["preprocessing"]["window"] = [0, 4095]
    write_json(tmp_path / "bundle.json", manifest)
    detector, (armed, _) = Detector.load(tmp_path), armed_and_clean
    files = [png(deep(armed, bits)) for bits in (12, 16, 9)]
    assert [result.decision for result in detector.scan(files)] == ["alarm", "error", "error"]
    assert len(list(detector.predict(files))) == 3
