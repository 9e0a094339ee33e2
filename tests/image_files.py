"""One picture, saved in many encodings, depths and layouts."""

import io
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from builders import encoded, picture

GUN = np.array([(60, 40), (100, 52), (97, 61), (75, 55), (68, 74), (58, 71)])


def scene(seed, armed=True):
    """Return a bag on white, as RGB of shape (96, 128, 3)."""
    rgb = np.full((96, 128, 3), 255, np.uint8)
    noise = np.random.default_rng(seed).integers(0, 8, (80, 112, 3), np.uint8)
    rgb[8:88, 8:120] = np.asarray(picture(seed, (112, 80))) // 2 + 118 + noise
    return cv2.fillPoly(rgb, [GUN], (10, 20, 70)) if armed else rgb


PLAIN = scene(0)


def grey(rgb):
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def deep(pixels, bits=16, dtype=np.uint16):
    """Return 8-bit pixels stretched to the range of `bits` bits."""
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(dtype)


def planar(values):
    """Return (H, W, C) values as (C, H, W)."""
    return np.ascontiguousarray(np.moveaxis(values, -1, 0))


def with_alpha(pixels, alpha):
    return np.dstack([pixels, np.broadcast_to(alpha, pixels.shape[:2]).astype(pixels.dtype)])


def saved(pixels, kind, mode=None, **options):
    """Return the file that Pillow writes in the format `kind`."""
    return encoded(Image.fromarray(pixels).convert(mode), kind, **options)


def tiff(values, *further_pages, **options):
    """Return a TIFF file. Each further page is a pair of its values and its options."""
    file = io.BytesIO()
    if values.ndim == 3:
        options.setdefault("photometric", "rgb")
    with tifffile.TiffWriter(file, byteorder=options.pop("byteorder", "<"), bigtiff=options.pop("big", False)) as out:
        out.write(values, **options)
        for page, page_options in further_pages:
            out.write(page, **page_options)
    return file.getvalue()


def packed_tiff(pixels, bits):
    """Return a grey TIFF whose samples do not fill whole bytes. They are packed here, not by the library under test."""
    values = deep(pixels, bits)
    rows = np.packbits((values[..., None] >> np.arange(bits)[::-1] & 1).reshape(len(values), -1), axis=1).tobytes()
    tags = {256: values.shape[1], 257: len(values), 258: bits, 259: 1, 262: 1, 273: 122, 277: 1, 278: len(values)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {279: len(rows)}).items())
    return b"II*\0" + struct.pack("<IH", 8, 9) + entries + bytes(4) + rows


def palette_tiff(pixels):
    colour_map = np.tile(257 * np.arange(256, dtype=np.uint16)[::-1], (3, 1))
    return tiff(255 - pixels, photometric="palette", colormap=colour_map)


def netpbm(values, white, text=False):
    magic = {(2, True): 2, (3, True): 3, (2, False): 5, (3, False): 6}[values.ndim, text]
    header = f"P{magic}\n# lane 7\n{values.shape[1]} {len(values)}\n{white}\n".encode()
    if text:
        return header + " ".join(map(str, values.ravel().tolist())).encode()
    return header + values.astype(">u2" if white > 255 else "u1").tobytes()


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(values):
    return bytes(imagecodecs.png_encode(values, level=1))


def interlaced_png(rgb):
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    rows = [b"\0" + row.tobytes() for top, left, down, across in passes for row in rgb[top::down, left::across]]
    header = png_chunk(b"IHDR", struct.pack(">II5B", rgb.shape[1], len(rgb), 8, 2, 0, 0, 1))
    return (
        b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(b"".join(rows), 1)) + png_chunk(b"IEND", b"")
    )


def avif(values, bits):
    return bytes(imagecodecs.avif_encode(values, 90, speed=10, bitspersample=bits, pixelformat="yuv444", numthreads=1))


def shrunk(pixels, times):
    return cv2.resize(pixels, None, fx=1 / times, fy=1 / times, interpolation=cv2.INTER_AREA)


def mpo(first, *others, **options):
    return saved(first, "MPO", save_all=True, append_images=list(map(Image.fromarray, others)), quality=90, **options)


class Encoding(NamedTuple):
    """One way to save an image, and the error that decoding it may have."""

    write: Callable
    tolerance: float = 0  # The mean difference from the picture, in levels of 255.
    is_grey: bool = False

    def save(self, rgb):
        return self.write(grey(rgb) if self.is_grey else rgb)

    def error(self, decoded, rgb):
        expected = grey(rgb) if self.is_grey else rgb
        return np.abs(np.atleast_3d(decoded).astype(int) - np.atleast_3d(expected)).mean()


def of_grey(write, tolerance=0):
    return Encoding(write, tolerance, is_grey=True)


ENCODINGS = {
    "jpeg": Encoding(lambda rgb: saved(rgb, "JPEG", quality=95), 5),
    "jpeg-progressive": Encoding(lambda rgb: saved(rgb, "JPEG", quality=95, progressive=True, subsampling=0), 5),
    "jpeg-restarts": Encoding(lambda rgb: saved(rgb, "JPEG", quality=95, restart_marker_rows=1, optimize=True), 5),
    "jpeg-cmyk": Encoding(lambda rgb: saved(rgb, "JPEG", "CMYK", quality=95), 5),
    "mpo-with-preview": Encoding(lambda rgb: mpo(rgb, shrunk(rgb, 2)), 5),
    "png": Encoding(png),
    "png-palette": Encoding(lambda rgb: encoded(Image.fromarray(rgb).quantize(method=2)), 8),
    "png-interlaced": Encoding(interlaced_png),
    "png-16": Encoding(lambda rgb: png(deep(rgb))),
    "png-12-in-16": Encoding(lambda rgb: png(deep(rgb, 12))),
    "png-unused-alpha": Encoding(lambda rgb: png(with_alpha(rgb, 0))),
    "png-faint-alpha": Encoding(lambda rgb: png(with_alpha(rgb, 9))),
    "png-cut-out": Encoding(lambda rgb: png(with_alpha(rgb, 255 * (rgb.min(axis=2) < 255)))),
    "png-16-unused-alpha": Encoding(lambda rgb: png(with_alpha(deep(rgb), 0))),
    "png-16-grey-alpha": of_grey(lambda pixels: png(with_alpha(deep(pixels), 65535))),
    "tiff": Encoding(tiff),
    "tiff-big-endian": Encoding(lambda rgb: tiff(deep(rgb), byteorder=">", big=True)),
    "tiff-lzw": Encoding(lambda rgb: saved(rgb, "TIFF", compression="tiff_lzw")),
    "tiff-packbits": Encoding(lambda rgb: saved(rgb, "TIFF", compression="packbits")),
    "tiff-jpeg": Encoding(lambda rgb: tiff(rgb, compression="jpeg", compressionargs={"level": 95}), 5),
    "tiff-cmyk": Encoding(lambda rgb: saved(rgb, "TIFF", "CMYK")),
    "tiff-ycbcr": Encoding(lambda rgb: saved(rgb, "TIFF", "YCbCr", compression="tiff_lzw"), 2),
    "tiff-tiles": Encoding(lambda rgb: tiff(rgb, tile=(48, 48))),
    "tiff-16-deflate": Encoding(lambda rgb: tiff(deep(rgb), compression="zlib", predictor=True, rowsperstrip=9999)),
    "tiff-16-planar": Encoding(lambda rgb: tiff(planar(deep(rgb)), planarconfig="separate")),
    "tiff-planar-tiles": Encoding(lambda rgb: tiff(planar(rgb), planarconfig="separate", tile=(32, 32))),
    "tiff-32": Encoding(lambda rgb: tiff(deep(rgb, 32, np.uint32))),
    "tiff-signed": Encoding(lambda rgb: tiff((deep(rgb, 16, np.int32) - 32768).astype(np.int16))),
    "tiff-signed-8": Encoding(lambda rgb: tiff((rgb.astype(np.int16) - 128).astype(np.int8))),
    "tiff-signed-12": Encoding(lambda rgb: tiff(deep(rgb, 12, np.int16))),
    "tiff-half": Encoding(lambda rgb: tiff((rgb / 255).astype(np.float16))),
    "tiff-float": Encoding(lambda rgb: tiff(rgb.astype(np.float32))),
    "tiff-float-overshoot": Encoding(lambda rgb: tiff((rgb / 250).astype(np.float32)), 6),
    "tiff-double": Encoding(lambda rgb: tiff(rgb / 255)),
    "tiff-unused-alpha": Encoding(lambda rgb: tiff(with_alpha(rgb, 0), extrasamples=["unassalpha"])),
    "tiff-premultiplied": Encoding(lambda rgb: tiff(with_alpha(deep(rgb) // 2, 32767), extrasamples=["assocalpha"]), 2),
    "tiff-spare-sample": Encoding(lambda rgb: tiff(with_alpha(rgb, 0), extrasamples=["unspecified"])),
    "tiff-pyramid": Encoding(lambda rgb: tiff(rgb, (rgb[::4, ::4], {"subfiletype": 1}), subifds=1)),
    "tiff-thumbnail-first": Encoding(lambda rgb: tiff(shrunk(rgb, 4), (rgb, {}), subfiletype=1)),
    "tiff-white-is-zero": of_grey(lambda pixels: tiff(255 - pixels, photometric="miniswhite")),
    "tiff-16-white-is-zero": of_grey(lambda pixels: tiff(deep(255 - pixels), photometric="miniswhite")),
    "tiff-12-white-is-zero": of_grey(lambda pixels: tiff(deep(255 - pixels, 12), photometric="miniswhite")),
    "tiff-float-white-is-zero": of_grey(lambda pixels: tiff(1 - pixels / 255, photometric="miniswhite")),
    "tiff-palette": of_grey(palette_tiff),
    "tiff-4": of_grey(lambda pixels: packed_tiff(pixels, 4), 5),
    "tiff-12": of_grey(lambda pixels: packed_tiff(pixels, 12)),
    "bmp": Encoding(lambda rgb: saved(rgb, "BMP")),
    "bmp-palette": of_grey(lambda pixels: saved(pixels, "BMP")),
    "gif": of_grey(lambda pixels: saved(pixels, "GIF")),
    "webp": Encoding(lambda rgb: saved(rgb, "WEBP", quality=90, method=0), 5),
    "webp-lossless": Encoding(lambda rgb: saved(rgb, "WEBP", lossless=True, quality=0, method=0)),
    "webp-unused-alpha": Encoding(lambda rgb: saved(with_alpha(rgb, 0), "WEBP", lossless=True, exact=True, method=0)),
    "avif": Encoding(lambda rgb: saved(rgb, "AVIF", quality=90, speed=10), 5),
    "avif-12": Encoding(lambda rgb: avif(deep(rgb, 12), 12), 3),
    "avif-8-in-12": Encoding(lambda rgb: avif(deep(rgb, 8), 12), 12),
    "ppm": Encoding(lambda rgb: netpbm(rgb, 255)),
    "ppm-12": Encoding(lambda rgb: netpbm(deep(rgb, 12), 4095)),
    "ppm-12-in-16": Encoding(lambda rgb: netpbm(deep(rgb, 12), 65535)),
    "ppm-text": Encoding(lambda rgb: netpbm(deep(rgb, 10), 1023, text=True)),
    "pgm-6": of_grey(lambda pixels: netpbm(deep(pixels, 6), 63), 2),
}
