"""Networks as plain data: a stock base, and the papers' parts as switches on it.

A network's name, size and switches decide its architecture, and nothing else does. Code outside this module and
`models/` asks for facts, such as `interface`, and never which network it has.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from threatscope.config.backbones import HUB_PATH, TIMM_NAME, backbone_name
from threatscope.config.parts import Part
from threatscope.core.errors import format_list
from threatscope.core.model_interface import ModelInterface
from threatscope.core.settings import Section

Paper = Literal["gema", "lim", "fer", "eod", "qaga"]

# The sizes of each base, a letter each, smallest first.
SIZES = {
    "yolov3-tiny": "n",
    "yolov5": "nsmlx",
    "yolov8": "nsmlx",
    "yolov9": "tsmce",
    "yolov10": "nsmblx",
    "yolo11": "nsmlx",
    "yolo26": "nsmlx",
    "rtdetr": "lx",
    "ssd": "m",
    "fcos": "nm",
    "faster-rcnn": "nm",
    "qaga": "m",
    "swift": "nsm",
}
# The bases that are built on torchvision. By size, the name of each backbone among timm's published weights.
IMAGENET_BACKBONES = {
    "ssd": {"m": "vgg16.tv_in1k"},
    "fcos": {"n": "resnet18.tv_in1k", "m": "resnet50.tv_in1k"},
    "faster-rcnn": {"n": "resnet18.tv_in1k", "m": "resnet50.tv_in1k"},
    "qaga": {"m": "swin_tiny_patch4_window7_224.ms_in1k"},
}
TWO_STAGE_BASES = ("faster-rcnn", "qaga")
# RT-DETR predicts boxes as shares of its input, SSD has fixed default boxes, and Swin exports for one shape only.
BASES_WITH_SQUARE_INPUT = ("rtdetr", "ssd", "qaga")
SSD_IMAGE_SIZE = 300
EDITABLE_BASES = ("yolov8", "yolov5")
# The bases that take a switch. Any switch that is not listed is for `EDITABLE_BASES`.
BASES_OF_SWITCH = {
    "doam": (*(base for base in SIZES if base.startswith("yolo")), "ssd", "fcos"),
    "lim": (*EDITABLE_BASES, "ssd", "fcos"),
    "lim_steps": (*EDITABLE_BASES, "ssd", "fcos"),
    "pyramid": ("ssd",),
    "backbone": (*EDITABLE_BASES, "yolov9", "yolov10", "yolo11", "yolo26", "fcos", "faster-rcnn"),
}
USER_BASE = "user"  # The base of a network that is the user's own code.
BASES_WITH_P2 = ("yolov8", "yolo26")  # Ultralytics has a layout with a level at stride 4 for these.
BASES_WITHOUT_NMS = ("yolov10", "yolo26", "rtdetr")
# Ultralytics publishes these with a newer, anchor-free head, as in `yolov5nu.pt`, and without masks.
BASES_WITH_UPDATED_HEADS = ("yolov3-tiny", "yolov5")
PUBLISHED_WEIGHTS = re.compile(r"(yolo(?:v\d+|11|26)(?:[nsmlxtbce]|-tiny)u?(?:-seg)?|rtdetr-[lx])(?:\.pt)?")


class Switches(Section):
    """The changes to a stock network. docs/methods.md describes each."""

    base: str = "yolov8"
    segment: bool = False
    p2: bool = False
    gelan: Literal["backbone", "neck"] | None = None
    attention: bool = False
    box_loss: Literal["ciou", "inner-ciou"] = "ciou"
    inner_ratio: Annotated[float, Field(ge=0.5, le=1.5)] = 0.7
    doam: bool = False
    lim: Literal["replace", "before"] | None = None
    lim_steps: Literal["top-down", "both", "boundary"] = "boundary"
    pyramid: Literal["fpn", "panet"] | None = None
    fer_stem: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    bottleneck_share: Annotated[float, Field(ge=0.2, le=0.8)] | None = None
    head_convs: Annotated[int, Field(ge=0, le=8)] = 0
    activation: Literal["silu", "relu", "hardswish", "leaky-relu"] = "silu"
    class_loss: Literal["bce", "varifocal"] = "bce"


class Network(Switches):
    """A whole architecture but for its number of classes. A bundle's manifest stores it."""

    size: str = "n"
    # The name of a model of timm's, which takes the place of the network's own backbone.
    backbone: Annotated[str, Field(pattern=f"^{TIMM_NAME}$")] | None = None
    code: Part | None = None  # The user's own class or model YAML. In a manifest it is a name, and is never loaded.
    code_sha256: str | None = None  # In a manifest: the hash of that code, as it was trained.

    @property
    def arguments(self) -> dict[str, Any]:
        """The further keywords for the constructor of a user's own network."""
        return dict(self.code.arguments) if self.code else {}

    @property
    def origin(self) -> str:
        """A sentence for the model card, on whose code the network is and under which licence."""
        if self.code and not self.code.is_layout:
            return "The network is the project's own code, whose licence is not known to threatscope."
        if self.base == "swift":
            return "The network is threatscope's own. It is trained with Ultralytics' loss, which is under AGPL-3.0."
        library = (
            "torchvision, under BSD-3-Clause" if self.base in IMAGENET_BACKBONES else "Ultralytics, under AGPL-3.0"
        )
        if self.backbone:
            return f"The network is built on {library}, and its backbone `{self.backbone}` on timm, under Apache-2.0."
        return f"The network is built on {library}."

    @property
    def stock_name(self) -> str:
        """What the network is called before our edits, such as `yolov8n`."""
        if self.code:
            return self.code.path
        if self.base == "yolov3-tiny":
            return self.base
        if self.base in ("rtdetr", "swift") or self.base in IMAGENET_BACKBONES:
            return f"{self.base}-{self.size}"
        return self.base + self.size

    @property
    def interface(self) -> ModelInterface:
        """What serving must know of this network, as far as its settings tell."""
        needs_nms = self.base not in BASES_WITHOUT_NMS
        return ModelInterface(
            stride=SSD_IMAGE_SIZE if self.base == "ssd" else 32,
            square_input=self.base in BASES_WITH_SQUARE_INPUT,
            needs_nms=needs_nms,
            has_masks=self.segment,
            has_heat_maps=needs_nms and self.base not in TWO_STAGE_BASES,
        )

    def published_weights_file(self, weights: str) -> str | None:
        """Return the published file that a value of `train.weights` names, or None if it names none."""
        if self.code and weights in ("coco", "imagenet"):
            raise ValueError(f"weights: {weights} is for the built-in networks. Name a file for {self.code.path}.")
        if self.backbone and (weights in ("coco", "imagenet") or PUBLISHED_WEIGHTS.fullmatch(weights)):
            raise ValueError(
                f"weights: {weights} is for the network's own backbone, which backbone: {self.backbone} replaces. "
                "Remove one of them. A backbone starts from its published weights by itself."
            )
        if self.base == "swift" and (weights in ("coco", "imagenet") or PUBLISHED_WEIGHTS.fullmatch(weights)):
            raise ValueError(f"weights: {weights} is not for swift, which has no published weights. Remove it.")
        if self.base in IMAGENET_BACKBONES:
            if weights == "coco" or PUBLISHED_WEIGHTS.fullmatch(weights):
                raise ValueError(f"weights: {weights} is for Ultralytics' networks. Use imagenet for {self.base}.")
            backbone = IMAGENET_BACKBONES[self.base][self.size]
            return backbone + HUB_PATH if weights == "imagenet" else None
        if weights == "imagenet":
            raise ValueError(f"weights: imagenet is for {format_list(IMAGENET_BACKBONES)}. Use coco for {self.base}.")
        if weights != "coco":
            named = PUBLISHED_WEIGHTS.fullmatch(weights)
            return f"{named[1]}.pt" if named else None
        if self.base in BASES_WITH_UPDATED_HEADS:
            return f"{self.stock_name}u.pt"
        return f"{self.stock_name}-seg.pt" if self.segment else f"{self.stock_name}.pt"

    @model_validator(mode="after")
    def _check_can_be_built(self) -> Self:
        if self.code:
            return self._check_user_network(self.code)
        self._check_p2()
        if self.base not in SIZES:
            raise ValueError(f"base {self.base!r} is not one of {format_list(SIZES)}.")
        if self.size not in list(SIZES[self.base]):
            raise ValueError(f"{self.base} has no size {self.size!r}. Use {format_list(SIZES[self.base])}.")
        self._check_base_takes_switches()
        self._check_backbone()
        if self.gelan == "backbone" and self.bottleneck_share:
            raise ValueError("gelan: backbone and bottleneck_share replace the same blocks. Use gelan: neck.")
        if self.gelan == "neck" and self.lim == "replace":
            raise ValueError("gelan: neck edits the neck that lim: replace removes. Use lim: before.")
        return self

    def _check_base_takes_switches(self) -> None:
        for switch in self.model_dump(exclude_defaults=True, exclude={"base", "size", "p2"}):
            bases = BASES_OF_SWITCH.get(switch, EDITABLE_BASES)
            if self.base not in bases:
                raise ValueError(f"{switch} can be switched on {format_list(bases, most=20)} only, not {self.base}.")
        if self.doam and self.stock_name == "yolov9e":
            raise ValueError("doam feeds one backbone, and yolov9e has two. Use another size.")
        if self.base in IMAGENET_BACKBONES and self.lim == "before":
            raise ValueError(f"lim: before is for a YOLO's neck. Use lim: replace on {self.base}.")
        if self.pyramid and self.lim:
            raise ValueError(f"pyramid: {self.pyramid} and lim take the same place. Use one of them.")

    def _check_backbone(self) -> None:
        if not self.backbone:
            return
        if self.stock_name == "yolov9e":
            raise ValueError("backbone replaces one backbone, and yolov9e has two. Use another size.")
        if switches := _backbone_switches(self.model_dump()):
            raise ValueError(
                f"{switches[0]}: {getattr(self, switches[0])} edits the network's own backbone, "
                f"which backbone: {self.backbone} replaces. Remove one of them."
            )

    def _check_user_network(self, code: Part) -> Self:
        if self.backbone:
            raise ValueError(f"backbone is for the built-in networks, and not {code.path}. Remove it.")
        if self.base != USER_BASE or self.model_dump(
            exclude_defaults=True, include=set(Switches.model_fields) - {"base"}
        ):
            raise ValueError(f"switches edit the built-in networks, and not {code.path}. Remove them.")
        if code.is_layout and code.arguments:
            raise ValueError(f"{code.path} takes no arguments. Write them into the file.")
        return self

    def _check_p2(self) -> None:
        if self.p2 and self.base not in BASES_WITH_P2:
            raise ValueError(f"p2 can be switched on {format_list(BASES_WITH_P2)} only, not {self.base}.")
        if self.p2 and self.segment:
            raise ValueError("p2 cannot go with segment, whose masks come from the level at stride 8.")
        if self.p2 and self.lim == "replace":
            raise ValueError("p2 extends the neck that lim: replace removes. Use lim: before.")


_GEMA = {"gelan": "backbone", "attention": True, "box_loss": "inner-ciou"}

# The settings behind each name. One of Ultralytics' networks has its smallest size, and any other its paper's.
NETWORKS: dict[str, dict[str, Any]] = {
    "gema": _GEMA,
    "gema-seg": _GEMA | {"segment": True},
    "lim": {"lim": "replace"},
    "fer": {"size": "m", "fer_stem": True, "dropout": 0.2},
    "eod": {"size": "m", "bottleneck_share": 0.4, "head_convs": 3},
    **{base: {"base": base, "size": sizes[0]} for base, sizes in SIZES.items()},
    **{base: {"base": base, "size": "m"} for base in IMAGENET_BACKBONES},
}
# The paper whose settings `recipe: paper` gives a network, unless `train.paper` names another.
PAPER_OF_NETWORK: dict[str, Paper] = {
    "gema": "gema",
    "gema-seg": "gema",
    "lim": "lim",
    "fer": "fer",
    "eod": "eod",
    "ssd": "lim",
    "fcos": "lim",
    "qaga": "qaga",
}


def network_values(name: str | Part, size: str | None = None, backbone: str | None = None) -> dict[str, Any]:
    """Return the fields of the `Network` that a name stands for. A stock name may end in its size: `yolov8s`.

    With a value of `train.backbone`, the paper's changes to the network's own backbone are left out.
    """
    if backbone:
        values = network_values(name, size)
        replaced = _backbone_switches(values)
        kept = {key: value for key, value in values.items() if key not in replaced}
        return kept | {"backbone": backbone_name(backbone)}
    if isinstance(name, Part):
        return {"base": USER_BASE, "code": name, "size": size or ""}
    if name not in NETWORKS and name[:-1] in SIZES:
        if size not in (None, name[-1]):
            raise ValueError(f"network {name} and size {size} disagree. Write network: {name[:-1]}.")
        name, size = name[:-1], name[-1]
    if name not in NETWORKS:
        raise ValueError(f"network {name!r} is not one of {format_list(NETWORKS, most=20)}.")
    return NETWORKS[name] | ({"size": size} if size else {})


def _backbone_switches(values: dict[str, Any]) -> list[str]:
    """Return the switches among a network's fields that edit a YOLO's own backbone."""
    switches = [switch for switch in ("bottleneck_share", "fer_stem") if values.get(switch)]
    return ["gelan", *switches] if values.get("gelan") == "backbone" else switches
