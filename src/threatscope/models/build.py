"""Builds the model that a network's settings describe. This is the one place that picks a family of networks."""

from threatscope.config.backbones import timm_architecture
from threatscope.config.networks import IMAGENET_BACKBONES, Network
from threatscope.core.errors import ThreatscopeError
from threatscope.models.pretrained import PretrainedWeights
from threatscope.models.protocol import Model, Traits
from threatscope.models.swift import SwiftModel
from threatscope.models.user_networks import user_model_class


def build_model(network: Network, class_count: int) -> Model:
    """Return an untrained model, on the CPU and in training mode."""
    model = _model_class(network)(network, class_count, **network.arguments)
    _complete(model, network, class_count)
    return model


def build_pretrained_model(network: Network, classes: list[str], pretrained: PretrainedWeights) -> tuple[Model, float]:
    """Return a model that starts from `pretrained`, and the share of the pretrained parameters that it took."""
    if pretrained.network:
        _check_same_backbone(network, pretrained.network, pretrained)
    elif network.backbone:  # Outside a bundle, these can only be a classifier's weights.
        model = build_model(network, len(classes))
        backbone = model.timm_backbone()
        assert backbone is not None
        backbone.load_classifier(pretrained)
        return model, pretrained.share_of(model.backbone_parameters())
    model, share = _model_class(network).from_pretrained(network, classes, pretrained)
    _complete(model, network, len(classes))
    return model, share


def traits_of(network: Network) -> Traits:
    """Return a network's traits without building it."""
    return _model_class(network).describe(network)


def _check_same_backbone(network: Network, parent: Network, pretrained: PretrainedWeights) -> None:
    """Refuse a bundle whose backbone is another than the network's, or lies under another family's head."""
    if timm_architecture(network.backbone or "") != timm_architecture(parent.backbone or ""):
        remedy = f"set backbone: {parent.backbone}" if parent.backbone else "remove backbone"
        raise ThreatscopeError(
            f"{pretrained.path} does not fit: its backbone is {parent.backbone or 'its own'}, and this network's is "
            f"{network.backbone or 'its own'}. Remove weights to start afresh, or {remedy} to continue from it."
        )
    if network.backbone and _model_class(network) is not _model_class(parent):
        raise ThreatscopeError(
            f"{pretrained.path} does not fit: it is a {parent.stock_name}, and this network is a "
            f"{network.stock_name}. Remove weights to start from the published backbone."
        )


def _model_class(network: Network) -> type[Model]:
    if network.code:
        return user_model_class(network.code)
    if network.base == "swift":
        return SwiftModel
    # A family is imported only when it is used, because its library takes seconds to load.
    if network.base in IMAGENET_BACKBONES:
        from threatscope.models.torchvision.family import model_class
    else:
        from threatscope.models.ultralytics.family import model_class

    return model_class(network)


def _complete(model: Model, network: Network, class_count: int) -> None:
    model.traits = model.describe(network)
    model.class_groups = [list(range(class_count))]
