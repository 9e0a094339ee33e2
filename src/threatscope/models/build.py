"""Builds the model that a network's settings describe. This is the one place that picks a family of networks."""

from threatscope.config.networks import IMAGENET_BACKBONES, Network
from threatscope.models.pretrained import PretrainedWeights
from threatscope.models.protocol import Model, Traits
from threatscope.models.user_networks import user_model_class


def build_model(network: Network, class_count: int) -> Model:
    """Return an untrained model, on the CPU and in training mode."""
    model = _model_class(network)(network, class_count, **network.arguments)
    _complete(model, network, class_count)
    return model


def build_pretrained_model(network: Network, classes: list[str], pretrained: PretrainedWeights) -> tuple[Model, float]:
    """Return a model that starts from `pretrained`, and the share of the pretrained parameters that it took."""
    model, share = _model_class(network).from_pretrained(network, classes, pretrained)
    _complete(model, network, len(classes))
    return model, share


def traits_of(network: Network) -> Traits:
    """Return a network's traits without building it."""
    return _model_class(network).describe(network)


def _model_class(network: Network) -> type[Model]:
    if network.code:
        return user_model_class(network.code)
    # A family is imported only when it is used, because its library takes seconds to load.
    if network.base in IMAGENET_BACKBONES:
        from threatscope.models.torchvision.family import model_class
    else:
        from threatscope.models.ultralytics.family import model_class

    return model_class(network)


def _complete(model: Model, network: Network, class_count: int) -> None:
    model.traits = model.describe(network)
    model.class_groups = [list(range(class_count))]
