"""Networks as plain data: a stock base, and the papers' parts as switches on it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from threatscope.core.errors import format_list
from threatscope.core.settings import Section

# Ultralytics' own sizes of each base.
SIZES = {
    "yolov3-tiny": "n",
    "yolov5": "nsmlx",
    "yolov8": "nsmlx",
    "yolov9": "tsmce",
    "yolov10": "nsmblx",
    "yolo11": "nsmlx",
    "yolo26": "nsmlx",
    "rtdetr": "lx",
}


class Switches(Section):
    base: str = "yolov8"
    segment: bool = False
    gelan: Literal["backbone", "neck"] | None = None
    attention: bool = False
    box_loss: Literal["ciou", "inner-ciou"] = "ciou"
    inner_ratio: Annotated[float, Field(ge=0.5, le=1.5)] = 0.7
    lim: Literal["replace", "before"] | None = None
    lim_steps: Literal["top-down", "both", "boundary"] = "boundary"
    fer_stem: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    bottleneck_share: Annotated[float, Field(ge=0.2, le=0.8)] | None = None
    head_convs: Annotated[int, Field(ge=0, le=8)] = 0
    activation: Literal["silu", "relu", "hardswish", "leaky-relu"] = "silu"
    class_loss: Literal["bce", "varifocal"] = "bce"


class Network(Switches):
    size: str = "n"

    @property
    def stock_name(self) -> str:
        """What Ultralytics calls the network before our edits."""
        return {"yolov3-tiny": self.base, "rtdetr": f"rtdetr-{self.size}"}.get(self.base, self.base + self.size)

    @property
    def needs_nms(self) -> bool:
        return self.base not in ("yolov10", "yolo26", "rtdetr")

    @property
    def needs_squares(self) -> bool:
        """RT-DETR predicts boxes as shares of its input, and has seen only squares."""
        return self.base == "rtdetr"

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if self.base not in SIZES:
            raise ValueError(f"base {self.base!r} is not one of {format_list(SIZES)}.")
        if self.size not in list(SIZES[self.base]):
            raise ValueError(f"{self.base} has no size {self.size!r}. Use {format_list(SIZES[self.base])}.")
        edits = self.model_dump(exclude_defaults=True, exclude={"base", "size"})
        if edits and self.base not in ("yolov5", "yolov8"):
            raise ValueError(f"{format_list(edits)} can be switched on yolov8 and yolov5 only, not {self.base}.")
        if self.gelan == "backbone" and self.bottleneck_share:
            raise ValueError("gelan: backbone and bottleneck_share replace the same blocks. Use gelan: neck.")
        if self.gelan == "neck" and self.lim == "replace":
            raise ValueError("gelan: neck edits the neck that lim: replace removes. Use lim: before.")
        return self


_GEMA = {"gelan": "backbone", "attention": True, "box_loss": "inner-ciou"}

# Each at its paper's size.
NETWORKS: dict[str, dict[str, Any]] = {
    "gema": _GEMA,
    "gema-seg": _GEMA | {"segment": True},
    "lim": {"lim": "replace"},
    "fer": {"size": "m", "fer_stem": True, "dropout": 0.2},
    "eod": {"size": "m", "bottleneck_share": 0.4, "head_convs": 3},
    **{base: {"base": base, "size": sizes[0]} for base, sizes in SIZES.items()},
}


def network_values(name: str, size: str | None = None) -> dict[str, Any]:
    """The switches behind a network's name. A stock network may carry its size, as in `yolov8s`."""
    if name not in NETWORKS and name[:-1] in SIZES:
        if size not in (None, name[-1]):
            raise ValueError(f"network {name} and size {size} disagree. Write network: {name[:-1]}.")
        name, size = name[:-1], name[-1]
    if name not in NETWORKS:
        raise ValueError(f"network {name!r} is not one of {format_list(NETWORKS, most=20)}.")
    return NETWORKS[name] | ({"size": size} if size else {})
