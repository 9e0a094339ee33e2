import io
import subprocess
import sys
import tracemalloc

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from pydicom.encaps import encapsulate, get_frame

from threatscope.core.errors import ImageError, WindowError
from threatscope.io.dicos.identity import is_dicos, read_identity
from threatscope.io.file_types import sniff
from threatscope.io.formats.signatures import open_picture
from threatscope.io.images import decode, inspect, memory_needed

from dicos_files import SYNTAXES, X_RAY, by_pydicom, by_toolkit, edited, resaved_by_toolkit
from image_files import PLAIN, deep, grey, planar, png, scene

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GREY = grey(PLAIN)
ROOT = X_RAY.removesuffix("2.2")


def jpeg_of(content):
    with pydicom.config.disable_value_validation():
        return get_frame(pydicom.dcmread(io.BytesIO(content)).PixelData, 0, number_of_frames=1)


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64", "float32"])
def test_what_the_toolkit_writes_is_read_exactly(dtype, syntax):
    # Random bytes give every size of difference between neighbours. The odd size needs padding.
    rng = np.random.default_rng(0)
    values = rng.random((31, 45), np.float32) if dtype == "float32" else rng.integers(0, 256, (31, 360), np.uint8)
    values = values.view(dtype)[:, :45].copy()
    if dtype == "uint16":
        values[3, :3] = 0, 32768, 0  # The one difference that has no extra bits.
    content = by_toolkit(values, syntax)
    np.testing.assert_array_equal(open_picture(content).read().colour, values, strict=True)
    for cut in (1, 9, 500):
        with pytest.raises(ImageError, match="damaged"):
            decode(content[: -cut - 4])


@pytest.mark.parametrize(
    "values",
    [GREY, deep(GREY, 12), deep(GREY), deep(GREY, 32, np.uint32), deep(GREY, 40, np.uint64), GREY / np.float32(255)],
    ids=lambda values: f"{values.dtype}-{values.max()}",
)
def test_any_depth_and_either_polarity_gives_the_same_picture(values):
    np.testing.assert_array_equal(decode(by_toolkit(values)), GREY)
    np.testing.assert_array_equal(decode(by_toolkit(values, colours="Monochrome1")), 255 - GREY)


def test_the_models_window_applies_and_the_files_does_not():
    content = by_toolkit(deep(GREY, 12), display_window=(100.0, 50.0))
    np.testing.assert_array_equal(decode(content, [0, 4095]), GREY)
    assert (inspect(content).white, inspect(content).width) == (4095, 128)
    with pytest.raises(WindowError, match="flatten"):
        decode(content, [0, 65535])


def test_values_are_masked_signed_and_rescaled():
    twelve_bits = {"BitsStored": 12, "HighBit": 11}
    np.testing.assert_array_equal(decode(by_pydicom(deep(GREY, 12) | 0xA000, **twelve_bits)), GREY)
    signed = (deep(GREY, 12).astype(np.int16) - 2048) & 0xFFF
    np.testing.assert_array_equal(decode(by_pydicom(signed, **twelve_bits), [-2048, 2047]), GREY)
    rescaled = by_pydicom(GREY.astype(np.uint16) * 4 + 100, RescaleSlope=0.25, RescaleIntercept=-25)
    np.testing.assert_array_equal(decode(rescaled), GREY)
    np.testing.assert_array_equal(decode(by_pydicom(GREY, PresentationLUTShape="INVERSE")), 255 - GREY)
    np.testing.assert_array_equal(decode(by_pydicom(GREY, PhotometricInterpretation="MONOCHROME1")), 255 - GREY)


def test_rgb_is_read_in_every_layout():
    jpeg = imagecodecs.jpeg8_encode(PLAIN, lossless=True, predictor=1, colorspace="RGB", outcolorspace="RGB")
    files = [
        by_pydicom(PLAIN),
        by_pydicom(deep(PLAIN), uid.RLELossless),
        by_pydicom(PLAIN, PlanarConfiguration=1, PixelData=planar(PLAIN).tobytes()),
        edited(by_toolkit(GREY), PhotometricInterpretation="RGB", SamplesPerPixel=3, PlanarConfiguration=0),
    ]
    files[-1] = edited(files[-1], PixelData=encapsulate([bytes(jpeg)]))
    for content in files:
        np.testing.assert_array_equal(decode(content), PLAIN)


def palette(table, bits, first=0):
    elements = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour, entries in zip(("Red", "Green", "Blue"), table.T, strict=True):
        elements[f"{colour}PaletteColorLookupTableDescriptor"] = [len(table), first, bits]
        elements[f"{colour}PaletteColorLookupTableData"] = entries.tobytes()
    return elements


def test_a_palette_is_applied_however_its_entries_are_stored():
    table = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    files = [
        by_pydicom(GREY, **palette(table, 8)),
        by_pydicom(GREY, **palette(table.astype(np.uint16), 8)),
        by_pydicom(GREY.astype(np.uint16) + 7, **palette(deep(table), 16, first=7)),
        resaved_by_toolkit(edited(by_toolkit(GREY), **palette(deep(table), 8))),
    ]
    for content in files:
        np.testing.assert_array_equal(decode(content), table[GREY])
    with pytest.raises(ImageError, match="not in its palette"):
        decode(by_pydicom(GREY, **palette(table[:100], 8)))


@pytest.mark.parametrize(
    ("elements", "cause"),
    [
        ({"SOPClassUID": ROOT + "1"}, "a DICOS CT scan"),
        ({"SOPClassUID": ROOT + "3"}, "Threat Detection Report"),
        ({"SOPClassUID": ROOT + "4.1"}, "body scan"),
        ({"SOPClassUID": uid.CTImageStorage}, "medical"),
        ({"NumberOfFrames": 2}, "several frames"),
        ({"Rows": 48}, "several frames"),
        ({"Rows": 95}, "bytes of pixels"),
        ({"Rows": 0, "PixelData": b""}, "no pixels"),
        ({"HighBit": 6}, "unsupported"),
        ({"RescaleSlope": 0}, "slope 0"),
        ({"PhotometricInterpretation": "YBR_FULL"}, "YBR_FULL"),
        ({"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "IDENTITY"}, "IDENTITY"),
        ({"ModalityLUTSequence": [pydicom.Dataset()]}, "lookup table"),
        ({"syntax": uid.DeflatedExplicitVRLittleEndian}, "transfer syntax"),
    ],
)
def test_any_other_file_is_refused_with_its_cause(elements, cause):
    with pytest.raises(ImageError, match=cause):
        decode(by_pydicom(GREY, **elements))


def test_a_second_picture_is_refused():
    content = by_toolkit(GREY)
    other = by_toolkit(grey(scene(1)))
    frames = [jpeg_of(content), jpeg_of(other)]
    files = [content + other, content + png(scene(1)), content + other[other.index(b"\xe0\x7f\x10\0") :]]
    files += [edited(content, PixelData=encapsulate(frames, has_bot=has_table)) for has_table in (True, False)]
    for file in files:
        with pytest.raises(ImageError, match=r"second picture|several frames|more data follows"):
            decode(file)


def test_jpeg_data_that_is_lost_inside_a_whole_file_is_noticed():
    content = by_toolkit(deep(GREY, 12))
    jpeg = jpeg_of(content)
    np.testing.assert_array_equal(decode(edited(content, PixelData=encapsulate([jpeg], 5))), GREY)
    for start in range(200, len(jpeg) - 600, 997):
        before, after = jpeg[:start], jpeg[start + 512 :]
        for damaged in (before + b"\xff\xd9", before + after, before + bytes(512) + after):
            with pytest.raises(ImageError, match="damaged"):
                decode(edited(content, PixelData=encapsulate([damaged])))


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_an_interrupted_copy_is_refused(syntax):
    content = by_toolkit(deep(GREY, 12), syntax)
    for kept in (140, 600, len(content) // 2):
        with pytest.raises(ImageError, match="damaged"):
            decode(content[:kept].ljust(len(content), b"\0"))


def test_limits_are_applied_from_the_header():
    content = by_toolkit(deep(GREY))
    with pytest.raises(ImageError, match="over the limit of 150,000,000"):
        decode(edited(content, Rows=60_000, Columns=60_000))
    with pytest.raises(ImageError, match="another size"):
        decode(edited(content, Rows=10))
    with pytest.raises(ImageError, match="does not end"):
        decode(content[: content.index(b"\x10\0\x20\0LO")] + bytes(1 << 20))


@pytest.mark.parametrize("syntax", SYNTAXES[:3])
def test_the_estimate_covers_the_arrays_of_decoding(syntax):
    content = by_toolkit(np.tile(deep(GREY, 12), (10, 10)), syntax, "Monochrome1")
    tracemalloc.start()
    decode(content)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 100 * GREY.size < peak <= memory_needed(content)


@pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom remarks on some damage.
@pytest.mark.parametrize("syntax", SYNTAXES[:3])
def test_changed_bytes_give_a_picture_or_an_image_error(syntax):
    content = by_toolkit(deep(GREY[:12, :16], 12), syntax)

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(st.integers(128, len(content) - 1), st.integers(0, 255), min_size=1, max_size=4))
    def check(changes):
        damaged = bytes(changes.get(position, byte) for position, byte in enumerate(content))
        try:
            read_identity(damaged)
            assert decode(damaged).shape == (12, 16)
        except ImageError:
            pass

    check()


def test_an_identity_is_read_from_the_header_alone():
    elements = {"PatientID": "Gepäck 7", "SpecificCharacterSet": "ISO_IR 100", "StationName": "L1"}
    content = edited(by_toolkit(GREY), Manufacturer="Acme", StudyInstanceUID="1.02.3", **elements)
    identity = read_identity(content[:-100])
    assert (identity.bag, identity.scan, identity.scanner) == ("Gepäck 7", "1.02.3", "Acme L1")
    assert identity.instance.encode() in content
    assert read_identity(by_toolkit(GREY)).known_bag == ""
    for length in range(0, content.index(b"\xe0\x7f\x10\0"), 7):
        with pytest.raises(ImageError):
            read_identity(content[:length])


def test_a_file_is_recognised_without_pydicom():
    report, medical = (by_pydicom(GREY, SOPClassUID=name) for name in (ROOT + "3", uid.CTImageStorage))
    files = [by_pydicom(GREY), report, medical, png(GREY)]
    assert [is_dicos(file) for file in files] == [True, True, False, False]
    assert [sniff(file) for file in files] == ["image", "other", "image", "image"]
    code = (
        "import sys; from threatscope.io import images; from threatscope.io.dicos import identity, report; "
        "file = sys.stdin.buffer.read(); images.decode(file); identity.is_dicos(file); print('pydicom' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], input=png(GREY)).strip() == b"False"


def test_a_missing_library_is_named_and_is_not_taken_for_damage(monkeypatch):
    content = by_toolkit(GREY)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ImageError, match="needs the library imagecodecs"):
        decode(content)
