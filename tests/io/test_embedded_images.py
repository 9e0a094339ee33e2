import io
import struct

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from threatscope.core.errors import ImageError
from threatscope.io.images import decode, decode_reduced, from_pillow, inspect

from builders import encoded
from image_files import ENCODINGS, PLAIN, grey, mpo, saved, scene, shrunk, tiff

CLEAN = scene(0, armed=False)  # The same bag, without its gun.
FORMATS = ["jpeg", "png", "tiff", "tiff-lzw", "bmp", "gif", "webp", "avif", "ppm", "ppm-text"]
GAIN_MAP = b'<x:xmpmeta xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:Version="1.0"/>'


def jpeg(pixels, **options):
    return saved(pixels, "JPEG", **options)


def apng(**options):
    return saved(CLEAN, "PNG", save_all=True, append_images=[Image.fromarray(PLAIN)], **options)


def imagej_stack():
    file = io.BytesIO()
    tifffile.imwrite(file, np.stack([grey(CLEAN), grey(PLAIN)]), imagej=True, truncate=True)
    return file.getvalue()


def avif_collection():
    """The alpha's link to the picture is given an unknown kind, which leaves two pictures."""
    return saved(np.dstack([CLEAN, grey(PLAIN)]), "AVIF", speed=10).replace(b"auxl", b"none")


@pytest.mark.parametrize("second", FORMATS)
@pytest.mark.parametrize("first", FORMATS)
def test_a_file_that_follows_another_is_refused(first, second):
    for gap in (b"", b"\r\n--boundary\r\n\r\n"):
        with pytest.raises(ImageError, match="second picture"):
            decode(ENCODINGS[first].save(CLEAN) + gap + ENCODINGS[second].save(PLAIN))


@pytest.mark.parametrize("second", FORMATS)
def test_a_damaged_file_that_follows_another_is_refused(second):
    file = ENCODINGS[second].save(PLAIN)
    for length in (len(file) * 9 // 10, 100):
        with pytest.raises(ImageError):
            decode(jpeg(CLEAN) + b"--frame\r\n\r\n" + file[:length])


HIDDEN = {
    "colour, called a gain map": lambda: jpeg(CLEAN) + jpeg(PLAIN, xmp=GAIN_MAP),
    "grey beside grey, called a gain map": lambda: jpeg(grey(CLEAN)) + jpeg(grey(PLAIN), xmp=GAIN_MAP),
    "other edges, called a gain map": lambda: jpeg(CLEAN) + jpeg(np.roll(grey(PLAIN), 20, 1), xmp=GAIN_MAP),
    "second is animated": lambda: jpeg(CLEAN) + b"xx" + apng(),
    "second is a stack": lambda: jpeg(CLEAN) + b"xx" + tiff(CLEAN, (PLAIN, {})),
    "tiff page, called a mask": lambda: tiff(CLEAN, (PLAIN, {"subfiletype": 2})).replace(
        struct.pack("<HHII", 254, 4, 1, 2), struct.pack("<HHII", 254, 4, 1, 4)
    ),
    "mpo": lambda: mpo(CLEAN, PLAIN),
    "mpo, smaller": lambda: mpo(CLEAN, shrunk(PLAIN, 2)),
    "mpo, third": lambda: mpo(CLEAN, shrunk(CLEAN, 2), PLAIN),
    "blank, then a bag": lambda: mpo(np.full_like(PLAIN, 255), PLAIN),
    "thumbnail, then the picture": lambda: jpeg(shrunk(PLAIN, 8)) + jpeg(PLAIN),
    "called a gain map": lambda: jpeg(np.full_like(PLAIN, 255)) + jpeg(PLAIN, xmp=GAIN_MAP),
    "first has no end": lambda: jpeg(CLEAN)[:-2] + jpeg(PLAIN),
    "gif has no trailer": lambda: saved(CLEAN, "GIF")[:-1] + jpeg(PLAIN),
    "second is cut": lambda: jpeg(CLEAN) + jpeg(PLAIN)[:1200],
    "second is heic": lambda: jpeg(CLEAN) + b"\0\0\0\x18ftypheic" + bytes(99),
    "apng": apng,
    "apng with a default image": lambda: apng(default_image=True),
    "webp": lambda: saved(CLEAN, "WEBP", save_all=True, append_images=[Image.fromarray(PLAIN)]),
    "avif": lambda: saved(CLEAN, "AVIF", save_all=True, append_images=[Image.fromarray(PLAIN)], speed=10),
    "avif collection": avif_collection,
    "tiff page": lambda: tiff(CLEAN, (PLAIN, {})),
    "tiff page, smaller": lambda: tiff(CLEAN, (shrunk(PLAIN, 2), {"subfiletype": 1})),
    "tiff page, lost": lambda: tiff(CLEAN, (PLAIN, {}))[: CLEAN.size + 256],
    "tiff sub-directory": lambda: tiff(CLEAN, (PLAIN, {}), subifds=1),
    "tiff volume": lambda: tiff(np.stack([CLEAN, PLAIN]), volumetric=True, photometric="rgb"),
    "imagej stack": imagej_stack,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_second_scene_is_refused_by_every_reader(name):
    file = HIDDEN[name]()
    for read in (decode, inspect, lambda content: decode_reduced(content, None, lambda *_: 32)):
        with pytest.raises(ImageError, match=r"second picture|several frames|missing"):
            read(file)


def test_a_second_scene_is_refused_in_a_pillow_image(tmp_path):
    (tmp_path / "a.mpo").write_bytes(mpo(CLEAN, PLAIN))
    for source in (tmp_path / "a.mpo", io.BytesIO(mpo(CLEAN, PLAIN))):
        with Image.open(source) as image:
            for _ in ("opened", "loaded"):
                with pytest.raises(ImageError, match="second picture"):
                    from_pillow(image)
                image.load()
        with pytest.raises(ImageError, match=r"second picture|further pictures"):
            from_pillow(image)


PHOTO = cv2.resize(PLAIN, (640, 480), interpolation=cv2.INTER_CUBIC)
TRAILERS = {
    "preview": lambda: jpeg(shrunk(PHOTO, 4), quality=60),
    "preview with bars": lambda: encoded(ImageOps.pad(Image.fromarray(PHOTO), (160, 160)), "JPEG"),
    "upright preview": lambda: jpeg(np.rot90(shrunk(PHOTO, 4), -1)),
    "gain map": lambda: jpeg(np.uint8(255 * (grey(shrunk(PHOTO, 4)) / 255) ** 2)),
    "flat gain map": lambda: jpeg(np.full((120, 160), 90, np.uint8)),
    "local gain map": lambda: jpeg(grey(shrunk(PHOTO, 4)) // 2 + np.arange(160, dtype=np.uint8) // 2, xmp=GAIN_MAP),
    "maker's data": lambda: b"\0\0Image_UTC_Data" + struct.pack("<Q", 7) + b"SEFHBMII*\0\xff\xd8\xff\xe0SEFT",
    "motion": lambda: b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(1 << 20),
}


@pytest.mark.parametrize("name", TRAILERS)
def test_what_cameras_append_changes_nothing(name):
    exif = Image.Exif()
    exif[274] = 6
    photo = jpeg(PHOTO, exif=exif, comment=jpeg(shrunk(PHOTO, 8)))
    assert np.array_equal(decode(photo + TRAILERS[name]()), decode(photo))
