"""Where a file of published weights is, and under which licence."""

from typing import NamedTuple

from threatscope.config.backbones import HUB_PATH, timm_architecture
from threatscope.config.networks import Network
from threatscope.core.errors import ThreatscopeError
from threatscope.models.build import traits_of
from threatscope.models.timm_models import pretrained_config

HUB_URL = "https://huggingface.co"
ULTRALYTICS_LICENCE = "AGPL-3.0, and COCO's own terms may apply too"
# Not all of timm's models were trained on ImageNet, and its config does not say which.
DATA_TERMS = "the terms of their training data, such as ImageNet's own, may apply too"


class Publication(NamedTuple):
    """A file of weights as its authors publish it."""

    name: str
    url: str
    licence: str  # It completes "Their licence is".


def find_publication(file_name: str, network: Network) -> Publication:
    """Describe the file that `Train.published_weights` names."""
    if not file_name.endswith(HUB_PATH):
        return Publication(file_name, f"{traits_of(network).weights_url}/{file_name}", ULTRALYTICS_LICENCE)
    name = file_name.removesuffix(HUB_PATH)
    config = pretrained_config(name)
    if not config.hf_hub_id:
        remedy = f"Fetch {config.url}" if config.url else f"Find weights for {timm_architecture(name)}"
        raise ThreatscopeError(
            f"timm has no weights for {name} on Hugging Face. {remedy}, and name the file in train.weights."
        )
    licence = "not stated by timm" if config.license in (None, "unknown") else f"{config.license} according to timm"
    return Publication(config.hf_hub_id, f"{HUB_URL}/{config.hf_hub_id}{HUB_PATH}", f"{licence}, and {DATA_TERMS}")
