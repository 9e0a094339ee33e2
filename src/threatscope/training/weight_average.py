"""The exponential moving average (EMA) of a model's weights, which is what gets validated and served."""

import math
from copy import deepcopy

import torch
from torch import Tensor

from threatscope.models.protocol import Model

RAMP_UPDATES = 2000  # The decay rises from 0 with this time constant, so that the initial weights are soon forgotten.
LONG_AVERAGE_PARTS = 10


class WeightAverage:
    """Keeps a frozen copy of a model, whose weights and BatchNorm statistics follow the model's."""

    def __init__(self, model: Model, decay: float) -> None:
        """`decay` is the share of the average that an update keeps. `model` must be on its device already."""
        self.model = deepcopy(model).eval().requires_grad_(False)
        self.decay = decay
        self.updates = 0
        self._averages = _float_tensors(self.model)
        self._current = _float_tensors(model)

    def update(self) -> None:
        """Move the average towards the model's present weights."""
        self.updates += 1
        torch._foreach_lerp_(self._averages, self._current, 1 - self._present_decay())

    def _present_decay(self) -> float:
        return self.decay * (1 - math.exp(-self.updates / RAMP_UPDATES))


class LongAverage(WeightAverage):
    """An average over about the last tenth of the updates, however few there have been.

    In the middle of a run, the learning rate is high and the weights are noisy. This average is far more accurate then.
    """

    def _present_decay(self) -> float:
        return min(self.decay, self.updates / (self.updates + LONG_AVERAGE_PARTS))


def _float_tensors(model: Model) -> list[Tensor]:
    """Return views of the weights and statistics, each once even if layers share it."""
    tensors = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    return [tensor.detach() for tensor in tensors.values() if tensor.is_floating_point()]
