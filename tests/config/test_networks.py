"""Settings that no network can be built from are refused when they are read."""

import pytest

from threatscope.config.training import Train


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": "fcos", "switches": {"attention": True}}, "attention can be switched on yolov8.*not fcos"),
        ({"network": "faster-rcnn", "switches": {"lim": "replace"}}, "lim can be switched on .*not faster-rcnn"),
        ({"network": "rtdetr", "switches": {"doam": True}}, "doam can be switched on .*not rtdetr"),
        ({"network": "yolov8", "switches": {"pyramid": "fpn"}}, "pyramid can be switched on ssd only"),
        ({"network": "yolov9e", "switches": {"doam": True}}, "yolov9e has two"),
        ({"network": "ssd", "switches": {"lim": "before"}}, "Use lim: replace on ssd"),
        ({"network": "ssd", "switches": {"lim": "replace", "pyramid": "fpn"}}, "take the same place"),
        ({"network": "ssd", "size": "n"}, "ssd has no size 'n'"),
        ({"network": "fcos", "weights": "coco"}, "Use imagenet for fcos"),
        ({"network": "gema", "weights": "imagenet"}, "Use coco for yolov8"),
    ],
)
def test_an_unsupported_combination_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Train(dataset="xray", data="split", pixels="original", **settings)
