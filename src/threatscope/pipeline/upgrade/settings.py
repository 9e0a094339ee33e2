"""Writes into params.yaml what version 0.1.0 took for granted, so that each model stays the network that it was."""

from threatscope.config.params import Params

# Version 0.1.0 gave EOD's blocks this share under `recipe: tuned`, and 0.4 under the other recipes.
_TUNED_BOTTLENECK_SHARE = 0.6


def implied_settings(params: Params) -> dict[str, float]:
    """Return the values, by their dotted keys, that give a params.yaml of version 0.1.0 its meaning in this one."""
    settings = {}
    for name, model in params.models.items():
        train = model.train
        has_share = "bottleneck_share" in train.switches.model_fields_set
        if train.network == "eod" and train.recipe == "tuned" and not has_share:
            settings[f"models.{name}.train.switches.bottleneck_share"] = _TUNED_BOTTLENECK_SHARE
    return settings
