"""Finds the marks by which the views of a unit are told apart, and by which views of other bags are noticed."""

import hashlib

import numpy as np

from threatscope.core.errors import ImageError
from threatscope.core.units import ViewMarks
from threatscope.io.dicos.identity import Identity, is_dicos, read_identity
from threatscope.runtime.inputs import Image, file_content, is_decoded
from threatscope.runtime.tensors import is_tensor


def identify(content: bytes) -> Identity | None:
    """Return what a DICOS file says of its bag and its scanner, or None for any other file or a damaged one."""
    try:
        return read_identity(content) if is_dicos(content) else None
    except ImageError:
        return None


def marks_of_file(sha256: str | None, identity: Identity | None) -> ViewMarks:
    """Return the marks of a file with this hash and, if it is DICOS, this identity."""
    return ViewMarks(sha256, identity.instance, bag=identity.known_bag) if identity else ViewMarks(sha256)


def marks_of_image(image: Image) -> ViewMarks:
    """Return the marks of a readable image in any form."""
    if is_tensor(image):
        image = image.detach().cpu().float()
    if is_decoded(image):
        return ViewMarks(hashlib.sha256(np.asarray(image).tobytes()).hexdigest())
    content = file_content(image)
    return marks_of_file(hashlib.sha256(content).hexdigest(), identify(content))
