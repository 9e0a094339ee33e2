"""A variant is one way to run a network: where it runs, and which shortcuts it takes."""

from typing import Any, Literal, NamedTuple

from pydantic import model_validator

from threatscope.core.errors import format_list
from threatscope.core.settings import Section

Device = Literal["any", "cpu", "cuda"]  # `any` is a GPU if the machine has one, and otherwise the CPU.
Precision = Literal["fp32", "fp16", "int8", "int8-backbone"]


class Target(NamedTuple):
    """Where a network runs: in which backend, on which device and in which precision."""

    backend: str
    device: Device
    precision: Precision

    def __str__(self) -> str:
        for name, target in NAMED_TARGETS.items():
            if target == self:
                return name
        return f"{self.backend} in {self.precision} on {self.device}"


# The names by which settings, options and reports know the targets.
NAMED_TARGETS = {
    "torch": Target("torch", "any", "fp32"),
    "cuda": Target("torch", "cuda", "fp16"),
    "onnx": Target("onnx", "cpu", "fp32"),
    "openvino": Target("openvino", "cpu", "fp32"),
    "int8": Target("openvino", "cpu", "int8"),
    "int8-backbone": Target("openvino", "cpu", "int8-backbone"),
}


class Variant(Section):
    """How a bundle's network is run. The default target is the reference, which every other is scored against."""

    backend: str = "torch"
    device: Device = "any"
    precision: Precision = "fp32"
    # Training chooses these two shortcuts, so that the network learns from what it will be served.
    crop_margin: int | None = None  # If set, the empty surroundings are cut away, but for this many pixels.
    reduced_jpeg: bool = False  # A large JPEG is decoded at a fraction of its size.
    silent_strides: list[int] = []  # The head's levels that the graph leaves out.
    shapes: list[list[int]] = []  # The heights and widths that the network is given, smallest first.

    @model_validator(mode="before")
    @classmethod
    def _read_engine(cls, stored: Any) -> Any:
        """Older manifests have one key, `engine`, which holds a target's name."""
        if not isinstance(stored, dict) or "engine" not in stored:
            return stored
        engine = stored["engine"]
        if not isinstance(engine, str) or engine not in NAMED_TARGETS:
            raise ValueError(f"engine {engine!r} is not one of {format_list(NAMED_TARGETS)}.")
        others = {key: value for key, value in stored.items() if key != "engine"}
        return others | NAMED_TARGETS[engine]._asdict()

    @property
    def target(self) -> Target:
        """The backend, the device and the precision together."""
        return Target(self.backend, self.device, self.precision)

    def __str__(self) -> str:
        parts = [str(self.target)]
        if self.silent_strides:
            parts.append(f"without strides {format_list(self.silent_strides)}")
        if self.crop_margin is not None:
            parts.append(f"cropped to content and {self.crop_margin} px")
        if self.reduced_jpeg:
            parts.append("JPEG decoded small")
        return ", ".join(parts)
