"""How a model is trained: its data, its network and its recipe."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from threatscope.config.backbones import HUB_PATH, backbone_name, is_backbone_path
from threatscope.config.names import normalise_slice_values
from threatscope.config.networks import Network, Paper, Switches, network_values
from threatscope.config.parts import Part, looks_like_part
from threatscope.core.settings import Name, Section, Seed

Kind = Literal["xray", "body", "photos"]
REGISTERED_MODEL = re.compile(r"[A-Za-z0-9][\w-]*(@[\w-]+|/\d+)")  # NAME@ALIAS or NAME/VERSION


def model_in_folder(path: str) -> str | None:
    """Return NAME for `models/NAME` or `runs/NAME`, the bundles of a project's model, or for the weights in one."""
    parts = PurePosixPath(path.removesuffix("/model.safetensors")).parts
    return parts[1] if len(parts) == 2 and parts[0] in ("models", "runs") else None


def _read_network(setting: Any) -> str | Part:
    """Return a built-in network's name as it is, and anything else as a user's own part."""
    if isinstance(setting, str) and not looks_like_part(setting):
        return setting
    return Part.model_validate(setting)


class Train(Section):
    """A model's `train` section of params.yaml. docs/params.md describes each setting."""

    # dvc.yaml reads these three, so they have no defaults.
    dataset: Name
    data: Literal["split", "balance", "bootstrap"]
    pixels: Literal["original", "denoised"]

    network: Annotated[str | Part, BeforeValidator(_read_network)]
    size: str | None = None
    switches: Switches = Switches()
    backbone: str | None = None
    weights: str | None = None
    teacher: str | None = None
    unlabelled: str | None = None
    augmentation: Part | None = None
    only: Annotated[dict[str, str], AfterValidator(normalise_slice_values)] = {}

    recipe: Literal["quick", "paper", "tuned"] = "tuned"
    paper: Paper | None = None
    # Each of these overrides the recipe's own choice.
    kind: Kind | None = None
    epochs: Annotated[int, Field(ge=1)] | None = None
    minutes: Annotated[float, Field(gt=0)] | None = None
    steps: Annotated[int, Field(ge=1)] | None = None
    lr: Annotated[float, Field(gt=0, le=1)] | None = None
    backbone_lr: Annotated[float, Field(ge=0, le=1)] | None = None
    weight_decay: Annotated[float, Field(ge=0, lt=1)] | None = None
    batch: Annotated[int, Field(ge=2)] | None = None
    image_size: Annotated[int, Field(ge=64, le=4096, multiple_of=32)] | None = None
    seed: Seed = 0
    devices: Annotated[int, Field(ge=1)] = 1

    @property
    def network_name(self) -> str:
        """The name of a built-in network, or the path of the user's own."""
        return self.network.path if isinstance(self.network, Part) else self.network

    @property
    def architecture(self) -> Network:
        """The network that `network`, `size` and `switches` describe."""
        values = network_values(self.network, self.size, self.backbone)
        return Network.model_validate(values | self.switches.model_dump(exclude_unset=True))

    @property
    def backbone_path(self) -> str | None:
        """`backbone` if it is a path, and otherwise None."""
        return self.backbone if self.backbone and is_backbone_path(self.backbone) else None

    @property
    def published_weights(self) -> str | None:
        """The published file that `weights` or else `backbone` names, as a mirror holds it, or None."""
        if self.weights:
            return self.architecture.published_weights_file(self.weights)
        return backbone_name(self.backbone) + HUB_PATH if self.backbone and not self.backbone_path else None

    @property
    def starts_from_backbone_only(self) -> bool:
        """Whether only the backbone is pretrained, so that the neck and the head start at random.

        `weights` may turn out to be a classifier's file, or a champion that does not exist yet. `find_starting_point`
        then takes it out of a job's settings.
        """
        return bool(self.backbone) and not self.weights

    @property
    def registered_weights(self) -> str | None:
        """`weights` if it names a registered model, and otherwise None."""
        return self.weights if REGISTERED_MODEL.fullmatch(self.weights or "") else None

    @property
    def registered_teacher(self) -> str | None:
        """`teacher` if it names a registered model, and otherwise None."""
        return self.teacher if REGISTERED_MODEL.fullmatch(self.teacher or "") else None

    @model_validator(mode="after")
    def _check_can_be_trained(self) -> Self:
        try:
            self.architecture  # noqa: B018
            self.published_weights  # noqa: B018
        except ValidationError as error:  # The network's own message is clear without pydantic's wrapping.
            raise error.errors()[0]["ctx"]["error"] from None
        if self.backbone_lr is not None and not self.backbone:
            raise ValueError("backbone_lr is the learning rate of backbone, which is not set. Remove it.")
        if self.batch and self.batch < 2 * self.devices:
            raise ValueError(f"a batch of {self.batch} is too small to share among {self.devices} devices.")
        return self
