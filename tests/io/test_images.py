import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
from PIL import Image

from threatscope.core.boxes import apply_exif_orientation
from threatscope.core.errors import ImageError
from threatscope.io.images import decode, decode_reduced, from_array, from_pillow, inspect, memory_needed
from threatscope.io.limits import read_image_file

from builders import encoded, picture
from image_files import ENCODINGS, PLAIN, deep, png_chunk, scene, tiff


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pixels_sizes_and_boxes_agree_on_exif_rotation(kind, orientation):
    stored = np.zeros((40, 64), np.uint8)
    stored[8:16, 8:32] = 255
    exif = Image.Exif()
    exif[274] = orientation
    file = encoded(Image.fromarray(stored), kind, exif=exif)
    pixels, facts = decode(file), inspect(file)
    assert (facts.height, facts.width) == pixels.shape[:2] == ((64, 40) if orientation > 4 else (40, 64))
    corners = apply_exif_orientation(np.array([[8.0, 8], [32, 16]]), orientation, (facts.width, facts.height))
    x, y, width, height = cv2.boundingRect((np.atleast_3d(pixels)[..., 0] > 128).astype(np.uint8))
    assert [*corners.min(0), *corners.max(0)] == [x, y, x + width, y + height]


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("RGB", "WEBP"), ("RGB", "BMP")]
)
def test_colour_modes_come_out_as_rgb(mode, kind):
    file = encoded(Image.new("RGB", (16, 16), (204, 51, 0)).convert(mode), kind) + b"bytes after the end"
    assert decode(file)[8, 8].tolist() == pytest.approx([204, 51, 0], abs=3)


def test_transparency_lies_on_white():
    assert decode(encoded(Image.new("LA", (4, 4), (0, 0))))[0, 0].tolist() == [255] * 3
    assert from_array(np.zeros((4, 4, 4), np.uint8))[0, 0].tolist() == [255] * 3


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("channels", [1, 3])
def test_twelve_bits_in_sixteen_keep_their_contrast(suffix, channels):
    values = np.zeros((4, 4, channels), np.uint16)
    values[0, :3, -1] = 0, 2048, 4095  # OpenCV's last channel is red.
    file = cv2.imencode(suffix, values)[1].tobytes()
    assert np.atleast_3d(decode(file))[0, :3, 0].tolist() == [0, 128, 255]
    assert np.atleast_3d(decode(file, [2048, 3000]))[0, :3, 0].tolist() == [0, 0, 255]
    assert inspect(file).white == 4095


def claiming_size(side, bits=8):
    file = bytearray(encoded(picture(0)))
    file[16:25] = struct.pack(">IIB", side, side, bits)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


def bmp_with_masks(*masks):
    header = struct.pack("<IiiHHI20x3I", 40, 4, 4, 1, 32, 3, *masks)
    return b"BM" + struct.pack("<I4xI", 130, 66) + header + bytes(range(64))


@pytest.mark.parametrize("read", [decode, inspect])
@pytest.mark.parametrize(
    ("file", "said"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (encoded(picture(0, (600, 500)), "JPEG")[:4000], "damaged"),
        (encoded(picture(0))[:400], "damaged"),
        (claiming_size(13_000), "over the limit"),
        (claiming_size(60_000), "over the limit"),
        (claiming_size(12_200, bits=16), "MiB, over the limit"),
        (bmp_with_masks(0xFF000000, 0xFFF0, 0xF), "unsupported"),
        (bytes(imagecodecs.jpeg8_encode(deep(PLAIN, 12), bitspersample=12)), "unsupported"),
        (tiff(np.zeros((8, 8), np.complex64)), "unsupported"),
        (tiff(deep(PLAIN[..., :2]), photometric="minisblack", extrasamples=[0]), "neither colour nor alpha"),
        (encoded(picture(0), "GIF", save_all=True, append_images=[picture(1)]), "several frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused(read, file, said):
    with pytest.raises(ImageError, match=said):
        read(file)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}])
def test_a_plain_jpeg_has_pillows_very_pixels(mode, options):
    content = encoded(picture(0, (101, 77)).convert(mode), "JPEG", **options)
    assert np.array_equal(decode(content), Image.open(io.BytesIO(content)))


@pytest.mark.parametrize("read", [decode, inspect, lambda content: decode_reduced(content, None, lambda *_: 100)])
def test_a_jpeg_that_has_lost_a_part_is_refused_and_padding_is_not(read):
    exif = Image.Exif()
    exif[274] = 1
    for options in ({}, {"exif": exif}):
        content = encoded(picture(0, (800, 600)), "JPEG", **options)
        read(content[:-2] + bytes(9) + content[-2:])
        read(padded := content.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1))
        read(cmyk := encoded(picture(0, (800, 600)).convert("CMYK"), "JPEG", **options))
        for whole in (content, padded, cmyk):
            with pytest.raises(ImageError, match="damaged"):
                read(whole[: len(whole) // 3] + whole[-2:])


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_gives_the_picture(name):
    encoding = ENCODINGS[name]
    file = encoding.save(PLAIN)
    assert encoding.error(decode(file), PLAIN) <= encoding.tolerance
    assert np.array_equal(decode(file + b"\r\nscanned at lane 7\0\0"), decode(file))
    assert (inspect(file).height, inspect(file).width) == PLAIN.shape[:2]


@pytest.mark.parametrize("name", ["tiff-16-planar", "tiff-16-white-is-zero", "png-12-in-16", "png-unused-alpha"])
def test_an_image_that_pillow_has_opened_is_read_as_its_file_is(name):
    file = ENCODINGS[name].save(PLAIN)
    assert np.array_equal(from_pillow(Image.open(io.BytesIO(file))), decode(file))


@pytest.mark.parametrize("name", ["tiff-16-planar", "tiff-16-white-is-zero"])
def test_an_image_that_pillow_has_misread_is_refused(name):
    image = Image.open(io.BytesIO(ENCODINGS[name].save(PLAIN)))
    image.load()
    with pytest.raises(ImageError, match="path or bytes"):
        from_pillow(image)


@pytest.mark.parametrize("name", ["png", "jpeg", "tiff", "tiff-lzw", "bmp", "webp", "avif", "mpo-with-preview"])
def test_what_was_drawn_on_a_pillow_image_is_read(name):
    image = Image.open(io.BytesIO(ENCODINGS[name].save(PLAIN)))
    image.paste((1, 2, 3), (0, 0, 9, 9))
    assert from_pillow(image)[4, 4].tolist() == [1, 2, 3]


def test_a_pillow_image_whose_file_was_closed_is_read_only_if_it_was_loaded(tmp_path):
    picture(0).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as unloaded, Image.open(tmp_path / "a.png") as loaded:
        loaded.load()
    assert np.array_equal(from_pillow(loaded), picture(0))
    with pytest.raises(ImageError, match="closed before it was loaded"):
        from_pillow(unloaded)


def test_a_name_that_no_file_can_have_is_refused():
    with pytest.raises(ImageError, match="cannot be read"):
        read_image_file(Path("a\0b"))


def test_a_png_is_turned_by_exif_that_follows_its_pixels():
    exif = Image.Exif()
    exif[274] = 8
    file = ENCODINGS["png"].save(PLAIN)
    file = file[:-12] + png_chunk(b"eXIf", exif.tobytes()[6:]) + file[-12:]
    assert np.array_equal(decode(file), np.rot90(PLAIN))


def test_a_jpeg_needs_no_other_formats_library():
    program = (
        "import sys; from threatscope.io.images import decode; decode(sys.stdin.buffer.read());"
        "print({'tifffile', 'imagecodecs', 'av'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], input=encoded(picture(0), "JPEG"), capture_output=True)
    assert done.stdout.strip() == b"set()"


def test_a_file_that_its_header_refuses_needs_no_memory():
    assert [memory_needed(file) for file in (b"", b"<html>", claiming_size(13_000))] == [0, 0, 0]
    assert memory_needed(claiming_size(12_000)) > 3 * 12_000**2


MEASURE_PEAK = """
import re, sys
from pathlib import Path
from threatscope.io.images import decode

def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

small, large = (Path(name).read_bytes() for name in sys.argv[1:])
decode(small)
before = status("VmRSS")
decode(large)
print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.long
@pytest.mark.parametrize("name", ENCODINGS)
def test_decoding_takes_no_more_memory_than_was_estimated(name, tmp_path):
    side = 1000 if "text" in name else 3000
    (tmp_path / "small").write_bytes(ENCODINGS[name].save(PLAIN))
    (tmp_path / "large").write_bytes(large := ENCODINGS[name].save(cv2.resize(scene(0), (side, side))))
    peak = subprocess.check_output([sys.executable, "-c", MEASURE_PEAK, tmp_path / "small", tmp_path / "large"])
    assert side**2 / 2 < int(peak) <= memory_needed(large)
