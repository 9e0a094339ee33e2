"""DICOS, the security scanners' form of DICOM: the parts of an image's file, and the report that answers it.

`io/formats/dicos.py` makes a picture of those parts. Importing these modules does not import pydicom, which is slow.
"""
