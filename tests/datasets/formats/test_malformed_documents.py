"""A malformed document gives an error that names it."""

import json

from hypothesis import given
from hypothesis import strategies as st

from threatscope.core.errors import ThreatscopeError

from builders import read
from tool_exports import (
    RECTANGLE,
    RUNS,
    brush,
    coco,
    datumaro,
    labelme,
    region,
    task,
)

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 200) | st.text("ax1", max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["x", "size", "counts"]), inner),
    max_leaves=5,
)

DOCUMENTS = [
    ("set.json", "coco", coco(RUNS | {"bbox": [], "area": 9, "attributes": {"rotation": 5}})),
    (
        "set.json",
        "datumaro",
        datumaro({"type": "mask", "rle": RUNS["segmentation"]}, {"type": "bbox", "bbox": [1] * 4}),
    ),
    ("set.json", "label-studio", [task("a.jpg", RECTANGLE, region(rle=brush([(255, 8000)]), brushlabels=["gun"]))]),
    ("a.json", "labelme", labelme(("circle", [[5, 5], [9, 9]], {}), ("polygon", [[1, 1], [9, 1], [9, 9]], {}))),
    ("set.json", "createml", [{"image": "a.jpg", "annotations": [{"label": "gun", "coordinates": {"x": 5}}]}]),
]


@given(st.sampled_from(DOCUMENTS), st.data())
def test_a_wrong_value_anywhere_in_a_document_never_gives_a_traceback(tmp_path_factory, document, data):
    name, label_format, content = document
    node = content = json.loads(json.dumps(content))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5))):
            break
        node = node[key]
    node[key] = data.draw(VALUES)
    try:
        dataset = read(tmp_path_factory.mktemp("set"), {"a.jpg": 1, name: content}, format=label_format)
    except ThreatscopeError as error:
        assert name in str(error)
    else:
        assert len(dataset.images) == 1
