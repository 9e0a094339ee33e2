"""The backend protocol: how a library turns a model into a bundle's files, and runs those files."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from threatscope.core.arrays import Pixels
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.postprocessing import Candidates
from threatscope.runtime.variant import Device, Precision


class Runner(Protocol):
    """A network that a backend has loaded. Any thread may call it."""

    worker_threads: int  # How many calling threads keep it busy.

    def __call__(self, inputs: Sequence[Pixels], min_score: float = 0.0, /, alone: bool = False) -> list[Candidates]:
        """Return the candidates for each (H, W, 3) input, in order. Boxes that score under `min_score` may be empty.

        A caller that is `alone` may have all cores.
        """

    def warm_up(self, network_input: Pixels, /) -> None:
        """Do whatever would make the first input of this shape slow."""


class OnnxModel(Protocol):
    """What a backend reads of a model's ONNX export. `models.onnx_export.ExportedModel` explains each part."""

    @property
    def onnx(self) -> bytes: ...

    @property
    def box_graphs(self) -> Mapping[int, bytes]: ...

    @property
    def float_scopes(self) -> Sequence[str]: ...

    @property
    def scopes_after_backbone(self) -> Sequence[str]: ...


class BuildSource(Protocol):
    """What packaging offers a backend to build from. Each part takes a while, and is made only if it is asked for."""

    @property
    def exported(self) -> OnnxModel:
        """The model as ONNX."""

    @property
    def calibration_inputs(self) -> Sequence[Pixels]:
        """Typical (H, W, 3) inputs of the network, from training images, for quantisation."""


class Backend(Protocol):
    """A library that runs networks. Its module imports that library only inside these methods, to start quickly."""

    def available(self, device: Device) -> bool:
        """Return whether this machine has the library, and can run it on `device`."""

    def build(self, source: BuildSource, precision: Precision) -> dict[str, bytes]:
        """Return the files, by name, that a bundle needs besides its weights to run here in `precision`."""

    def load(self, bundle: Bundle) -> Runner:
        """Return the network of a bundle that holds the files from `build`."""
