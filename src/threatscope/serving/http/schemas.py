"""Describes requests and answers for the OpenAPI document. Each status has an example, or /docs would make one up."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from threatscope.core.decision import REASONS, Reason

Responses = dict[int | str, dict[str, Any]]

_REASONS_IN_WORDS = " ".join(f"`{reason}`: {sentence}" for reason, sentence in REASONS.items())


class Detection(BaseModel):
    """One object that was found."""

    name: str = Field(alias="class")
    score: float
    box_xyxy: list[float] = Field(description="Pixel corners in the upright original image.")
    polygons: list[list[float]] | None = Field(None, description="From a network with masks.")


class Answer(BaseModel):
    """The decision on one image."""

    source: str = Field(description="The file's name, or else the `source` that was given.")
    decision: Literal["alarm", "review", "clear"]
    reasons: list[Reason] = Field(
        description=f"With any, the decision is at least `review`, even without a detection. {_REASONS_IN_WORDS}"
    )
    score: float = Field(description="The best threat's score, also when the decision is `clear`.")
    detections: list[Detection]
    opaque_boxes_xyxy: list[list[float]] = Field([], description="The regions behind the reason `opaque`.")
    model: str = Field(description="The version that decided, such as gema/3.")
    bundle: str = Field(description="Its bundle's SHA-256.")
    synthetic: bool = Field(description="Whether it was trained on the generated sample.")


class HeatMap(Detection):
    """A threat, with a picture of what made the model find it, as a data URI."""

    picture: str


class Explained(Answer):
    """The decision on one image, with pictures."""

    picture: str = Field(description="The image with its boxes and opaque regions, as a data URI.")
    heat_maps: list[HeatMap]


class Refusal(BaseModel):
    """The image was not judged."""

    source: str
    decision: Literal["error"]
    reasons: list[Reason] = Field(max_length=0)
    score: None
    detections: list[Detection] = Field(max_length=0)
    error: str = Field(description="What went wrong.")
    model: str | None = Field(None, description="This and the next two are kept from a caller without the token.")
    bundle: str | None = None
    synthetic: bool | None = None


class Readiness(BaseModel):
    """Whether the server can take an image at full speed."""

    ready: bool
    why: str | None = Field(None, description="Why not.")


def _response(description: str, example: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"example": example}}}


def _refusal(description: str, error: str) -> dict[str, Any]:
    example: dict[str, Any] = {
        "source": "",
        "decision": "error",
        "reasons": [],
        "score": None,
        "detections": [],
        "error": error,
    }
    return {"model": Refusal, **_response(description, example)}


_FILE = {"type": "string", "format": "binary"}
UPLOAD: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {
                    "type": "object",
                    "properties": {"file": _FILE},
                    "required": ["file"],
                    "additionalProperties": False,
                }
            },
            "application/octet-stream": {"schema": _FILE},
        },
    }
}
REFUSALS: Responses = {
    400: _refusal("The form is not exactly one whole file.", "the form is empty or cut short"),
    401: _refusal("The token is missing or wrong.", "the token is missing or wrong"),
    408: _refusal("The upload stalled or took too long.", "the upload took over 60 s"),
    413: _refusal("The upload, or the image in it, is too large.", "the upload is over the limit of 64 MiB"),
    422: _refusal("The image cannot be read.", "the file is empty"),
    429: _refusal("The server is busy.", "the queue is full; send the image again"),
    500: _refusal("The server failed.", "the server failed; its log says why"),
}

_GUN = {"class": "gun", "score": 0.91, "box_xyxy": [212.5, 140.0, 331.0, 228.5]}
_ALARM = {
    "source": "bag.png",
    "decision": "alarm",
    "reasons": ["opaque"],
    "score": 0.91,
    "detections": [_GUN],
    "opaque_boxes_xyxy": [[40.0, 60.0, 180.0, 200.0]],
    "model": "gema/3",
    "bundle": "9f2c...",
    "synthetic": False,
}
_PICTURE = {"picture": "data:image/jpeg;base64,..."}
SCAN: Responses = {200: _response("The decision.", _ALARM), **REFUSALS}
EXPLAIN: Responses = {
    200: _response("The decision, with pictures.", _ALARM | _PICTURE | {"heat_maps": [_GUN | _PICTURE]}),
    **REFUSALS,
}
READINESS: Responses = {
    200: _response("It is ready.", {"ready": True}),
    503: {
        "model": Readiness,
        **_response("It is compiling the model, or is full.", {"ready": False, "why": "the queue is full"}),
    },
}
