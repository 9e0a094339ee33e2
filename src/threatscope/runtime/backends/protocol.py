"""What a backend offers."""

from collections.abc import Sequence
from typing import Protocol

from threatscope.core.arrays import Pixels
from threatscope.runtime.postprocessing import Candidates


class Runner(Protocol):
    """Any thread may call it. `worker_threads` threads keep it busy."""

    worker_threads: int

    def __call__(self, canvases: Sequence[Pixels], floor: float = 0.0, alone: bool = False) -> list[Candidates]:
        """Boxes that score under `floor` may be left empty."""

    def warm_up(self, canvas: Pixels) -> None: ...
