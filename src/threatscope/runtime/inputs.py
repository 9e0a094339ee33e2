"""The inputs of a detector."""

import os
from typing import NamedTuple

import numpy as np
from PIL import Image as Pillow

from threatscope.core.arrays import Pixels
from threatscope.runtime.image_checks import CheckResult

Image = str | os.PathLike[str] | bytes | np.ndarray | Pillow.Image


class PreparedImage(NamedTuple):
    rgb: Pixels  # At the network's scale.
    original_wh: tuple[int, int]
    doubts: CheckResult
