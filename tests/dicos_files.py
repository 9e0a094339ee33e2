"""DICOS images, as the reference toolkit in pydicos writes them and as pydicom does."""

import io
import tempfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.filewriter import correct_ambiguous_vr
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

X_RAY = "1.2.840.10008.5.1.4.1.1.501.2.2"
SYNTAXES = [
    "LosslessJPEG",
    "LosslessRLE",
    "LittleEndianExplicit",
    "LittleEndianExplicitExtended",
    "LittleEndianImplicit",
]
_TOOLKIT_TYPES = {"uint8": "Unsigned8", "uint16": "Unsigned16", "uint32": "Unsigned32", "uint64": "Unsigned64"}


def toolkit():
    """Return the toolkit's module. Its wheels are for x86-64 Linux, so elsewhere the test is skipped."""
    return pytest.importorskip("pyDICOS")


def by_toolkit(values, syntax="LosslessJPEG", colours="Monochrome2", display_window=None):
    """Return the file in which the toolkit saves grey values (H, W)."""
    sdk = toolkit()
    image = sdk.DX(
        sdk.OBJECT_OF_INSPECTION_TYPE.enumTypeBaggage,
        sdk.PRESENTATION_INTENT_TYPE.enumPresentation
        if display_window
        else sdk.PRESENTATION_INTENT_TYPE.enumProcessing,
        sdk.PIXEL_DATA_CHARACTERISTICS.enumOriginal,
        getattr(sdk.PHOTOMETRIC_INTERPRETATION, f"enum{colours}"),
    )
    kind = _TOOLKIT_TYPES.get(values.dtype.name, "Float")
    pixels = image.GetXRayData()
    pixels.Allocate(
        getattr(sdk.IMAGE_DATA_TYPE, "enumFloat" if kind == "Float" else f"enum{kind}Bit"), *values.shape[::-1]
    )
    np.array(getattr(pixels, f"Get{kind}")(), copy=False)[:] = values
    image.SetKVP(140.0)
    image.SetXRayTubeCurrent(1.0)
    if display_window:
        image.SetWindowCenterAndWidth(*display_window)
    return _write(image, syntax)


def resaved_by_toolkit(content):
    """Return an image's file as the toolkit writes it after reading it."""
    image = toolkit().DX()
    read_by_toolkit(image, content)
    return _write(image, "LosslessJPEG")


def read_by_toolkit(target, content):
    """Read a file into one of the toolkit's objects, which must log nothing."""
    sdk = toolkit()
    log = sdk.ErrorLog()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file.dcs")
        path.write_bytes(content)
        is_read = target.Read(sdk.Filename(str(path)), log, None)
    assert (is_read, log.GetErrorLog().Get()) == (True, "")
    return target


def _write(image, syntax):
    sdk = toolkit()
    log = sdk.ErrorLog()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image.dcs")
        is_written = image.Write(sdk.Filename(str(path)), log, getattr(sdk.TRANSFER_SYNTAX, f"enum{syntax}"))
        assert is_written, log.GetErrorLog().Get()
        return path.read_bytes()


def by_pydicom(values, syntax=ExplicitVRLittleEndian, **elements):
    """Return the file in which pydicom saves integers (H, W) or (H, W, 3), with these further elements."""
    image = pydicom.Dataset()
    image.SOPClassUID = X_RAY
    image.StudyInstanceUID = generate_uid()
    bits = 8 * values.itemsize
    image.set_pixel_data(values, "RGB" if values.ndim == 3 else "MONOCHROME2", bits)
    if syntax.is_compressed:
        image.compress(syntax)
    image.file_meta.TransferSyntaxUID = syntax
    return _saved(image, elements)


def edited(content, **elements):
    """Return a file with some of its elements changed."""
    with pydicom.config.disable_value_validation():  # The toolkit's UIDs have leading zeros.
        return _saved(pydicom.dcmread(io.BytesIO(content)), elements)


def _saved(image, elements):
    image.update(elements)
    correct_ambiguous_vr(image, is_little_endian=True)
    file = io.BytesIO()
    image.save_as(file, enforce_file_format=True)
    return file.getvalue()
