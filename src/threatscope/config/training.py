"""How a model is trained: its data, its network and its recipe."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from threatscope.config.names import normalise_slice_values
from threatscope.config.networks import Network, Switches, network_values
from threatscope.core.settings import Name, Section, Seed

Kind = Literal["xray", "body", "photos"]


class Train(Section):
    # dvc.yaml reads these three, so they have no defaults.
    dataset: Name
    data: Literal["split", "balance", "bootstrap"]
    pixels: Literal["original", "denoised"]

    network: str
    size: str | None = None
    switches: Switches = Switches()
    weights: str | None = None
    only: Annotated[dict[str, str], AfterValidator(normalise_slice_values)] = {}

    recipe: Literal["quick", "paper", "tuned"] = "tuned"
    paper: Literal["gema", "lim", "fer", "eod"] | None = None
    kind: Kind | None = None
    epochs: Annotated[int, Field(ge=1)] | None = None
    minutes: Annotated[float, Field(gt=0)] | None = None
    steps: Annotated[int, Field(ge=1)] | None = None
    lr: Annotated[float, Field(gt=0, le=1)] | None = None
    weight_decay: Annotated[float, Field(ge=0, lt=1)] | None = None
    batch: Annotated[int, Field(ge=2)] | None = None
    image_size: Annotated[int, Field(ge=64, le=4096, multiple_of=32)] | None = None
    seed: Seed = 0
    devices: Annotated[int, Field(ge=1)] = 1

    @property
    def architecture(self) -> Network:
        values = network_values(self.network, self.size)
        if "bottleneck_share" in values and self.recipe == "tuned":
            # The reading of EOD that takes pretrained weights without loss.
            values["bottleneck_share"] = 0.6
        return Network.model_validate(values | self.switches.model_dump(exclude_unset=True))

    @property
    def published_weights(self) -> str | None:
        """The file among Ultralytics' releases that `weights` names, if it names one."""
        network = self.architecture
        if self.weights == "coco":
            anchor_free = "u" if network.base in ("yolov3-tiny", "yolov5") else ""
            return f"{network.stock_name}{anchor_free}{'-seg' if network.segment and not anchor_free else ''}.pt"
        named = re.fullmatch(
            r"(yolo(?:v\d+|11|26)(?:[nsmlxtbce]|-tiny)u?(?:-seg)?|rtdetr-[lx])(?:\.pt)?", self.weights or ""
        )
        return f"{named[1]}.pt" if named else None

    @property
    def registered_weights(self) -> str | None:
        """`weights`, if it has the form NAME@ALIAS or NAME/VERSION."""
        return self.weights if re.fullmatch(r"[A-Za-z0-9][\w-]*(@[\w-]+|/\d+)", self.weights or "") else None

    @model_validator(mode="after")
    def _can_be_trained(self) -> Self:
        try:
            self.architecture  # noqa: B018
        except ValidationError as error:
            raise error.errors()[0]["ctx"]["error"] from None
        if self.batch and self.batch < 2 * self.devices:
            raise ValueError(f"a batch of {self.batch} is too small to share among {self.devices} devices.")
        return self
