"""One reader for each image format.

Each has a function `open_picture`, which reads only the header and returns a `Picture` that can then be decoded.
`signatures.py` chooses the reader.
"""
