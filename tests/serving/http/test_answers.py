"""What the answers, the metrics and the OpenAPI document say."""

import base64

import numpy as np
import pytest
from PIL import Image

from threatscope.io.images import decode
from threatscope.serving.http import schemas

from builders import encoded

GREY = encoded(Image.new("L", (100, 100), 128))


def test_reasons_are_answered_counted_and_drawn(serve, referring):
    service, client = serve()
    answer = client.post("/scan", content=GREY).json()
    assert (answer["decision"], answer["reasons"], answer["detections"]) == ("review", ["opaque", "unfamiliar"], [])
    assert schemas.Answer.model_validate(answer, extra="forbid").opaque_boxes_xyxy == [[10, 20, 60, 70]]

    explained = schemas.Explained.model_validate(client.post("/explain", content=GREY).json(), extra="forbid")
    picture = decode(base64.b64decode(explained.picture.partition(",")[2]))
    is_coloured = np.ptp(picture, axis=2) > 40
    assert (picture.shape, explained.heat_maps) == ((900, 900, 3), [])
    assert is_coloured[400, 535:545].any()  # The region's right edge, at nine times the size.
    assert not is_coloured[400, 560:].any()

    metrics = client.get("/metrics").text
    for reason in answer["reasons"]:
        labels = f'model="{service.served.current.detector.version}",reason="{reason}"'
        assert f"threatscope_reasons_total{{{labels}}} 1.0" in metrics


@pytest.mark.parametrize("side", [100, 2200], ids=["ordinary", "large"])
@pytest.mark.parametrize("path", ["/scan", "/explain"])
def test_a_black_image_is_never_clear(serve, path, side):
    _, client = serve()
    answer = client.post(path, content=encoded(Image.new("L", (side, side)))).json()
    assert answer["decision"] in ("review", "alarm")
    assert "blank" in answer["reasons"]


def test_every_documented_error_is_an_error_as_real_ones_are(serve):
    _, client = serve()
    document = client.get("/openapi.json").json()
    assert document["components"]["schemas"]["Refusal"]["properties"]["decision"]["const"] == "error"
    for path, method in (("/scan", "post"), ("/explain", "post"), ("/drift", "get"), ("/metrics", "get")):
        errors = [said for status, said in document["paths"][path][method]["responses"].items() if status != "200"]
        assert errors
        for said in errors:
            (content,) = said["content"].values()
            assert content["schema"]["$ref"].endswith("/Refusal")
            assert content["example"]["decision"] == "error"
    for request in ({"content": b"no image"}, {"content": GREY, "headers": {"Host": "example.test"}}):
        schemas.Refusal.model_validate(client.post("/scan", **request).json(), extra="forbid")


@pytest.mark.parametrize(
    ("token", "encoding"),
    [("sixteen letters, voilà", "latin-1"), ("sixteen letters, voilà", "utf-8"), ("鍵" * 16, "utf-8")],
)
def test_a_token_need_not_be_ascii(serve, token, encoding):
    _, client = serve(token=token)
    for sent, status in ((token, 200), (token[:-1], 401)):
        assert client.get("/drift", headers={"Authorization": f"Bearer {sent}".encode(encoding)}).status_code == status
