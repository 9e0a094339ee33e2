"""Names for the NumPy arrays that the packages hand to one another."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Pixels = NDArray[np.uint8]  # An image: (H, W) if it is grey, and (H, W, 3) in RGB order otherwise.
