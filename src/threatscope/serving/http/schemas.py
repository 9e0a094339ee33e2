"""Describes requests and answers for the OpenAPI document. Each status has an example, or /docs would make one up."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from threatscope.core.decision import REASONS, Reason
from threatscope.core.units import UNIT_REASONS, UnitReason
from threatscope.serving.http.limits import MOST_VIEWS

Responses = dict[int | str, dict[str, Any]]


def _in_words(reasons: Mapping[Any, str]) -> str:
    return " ".join(f"`{reason}`: {sentence}" for reason, sentence in reasons.items())


class Detection(BaseModel):
    """One object that was found."""

    name: str = Field(alias="class")
    score: float
    box_xyxy: list[float] = Field(description="Pixel corners in the upright original image.")
    polygons: list[list[float]] | None = Field(None, description="From a network with masks.")


class Served(BaseModel):
    """Who gave an answer, and where it is kept."""

    model: str = Field(description="The version that decided, such as gema/3.")
    bundle: str = Field(description="Its bundle's SHA-256.")
    synthetic: bool = Field(description="Whether it was trained on the generated sample.")
    id: str | None = Field(None, description="The answer's entry in the decision log, if one is kept.")


class Judged(BaseModel):
    """The decision on one image."""

    source: str = Field(description="The file's name, or else the `source` that was given.")
    decision: Literal["alarm", "review", "clear"]
    reasons: list[Reason] = Field(
        description=f"With any, the decision is at least `review`, even without a detection. {_in_words(REASONS)}"
    )
    score: float = Field(description="The best threat's score, also when the decision is `clear`.")
    detections: list[Detection]
    opaque_boxes_xyxy: list[list[float]] = Field([], description="The regions behind the reason `opaque`.")


class Answer(Served, Judged):
    """The decision on one image, and who gave it."""


class HeatMap(Detection):
    """A threat, with a picture of what made the model find it, as a data URI."""

    picture: str


class Explained(Answer):
    """The decision on one image, with pictures."""

    picture: str = Field(description="The image with its boxes and opaque regions, as a data URI.")
    heat_maps: list[HeatMap]
    heat_maps_error: str | None = Field(None, description="Why this install cannot draw them.")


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
    id: str | None = None


class UnitAnswer(Served):
    """The decision on one bag or person, which is the highest among its views."""

    unit: str
    decision: Literal["alarm", "review", "clear"]
    reasons: list[Reason | UnitReason] = Field(
        description=f"Those of its images, and its own. With any, it is at least `review`. {_in_words(UNIT_REASONS)}"
    )
    score: float = Field(description="The best threat's score in any view.")
    images: list[Judged | Refusal]


class UnitRefusal(Served):
    """No view of the unit was judged."""

    unit: str
    decision: Literal["error"]
    reasons: list[UnitReason]
    score: None
    images: list[Refusal]
    error: str = Field(description="What went wrong.")


class Readiness(BaseModel):
    """Whether the server can take an image at full speed."""

    ready: bool
    why: str | None = Field(None, description="Why not.")


def _response(description: str, example: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"example": example}}}


def _refusals(model: type[BaseModel], example: dict[str, Any]) -> Responses:
    """Describe each refusal, as an answer of the kind `model` that has the keys of `example` too."""
    example = example | {"decision": "error", "reasons": [], "score": None}
    return {
        status: {"model": model, **_response(description, example | {"error": error})}
        for status, (description, error) in _REFUSALS.items()
    }


def _upload(files: dict[str, Any]) -> dict[str, Any]:
    """Describe a body that is one raw image, or a form whose field `file` has the schema `files`."""
    form = {"type": "object", "properties": {"file": files}, "required": ["file"], "additionalProperties": False}
    content = {"multipart/form-data": {"schema": form}, "application/octet-stream": {"schema": _FILE}}
    return {"requestBody": {"required": True, "content": content}}


_FILE = {"type": "string", "format": "binary"}
UPLOAD = _upload(_FILE)
VIEWS = _upload({"type": "array", "items": _FILE, "minItems": 1, "maxItems": MOST_VIEWS})
_REFUSALS = {
    400: ("The form is not whole, or holds more than its files.", "the form is empty or cut short"),
    401: ("The token is missing or wrong.", "the token is missing or wrong"),
    408: ("The upload stalled or took too long.", "the upload took over 60 s"),
    413: ("The upload, or an image in it, is too large.", "the upload is over the limit of 64 MiB"),
    422: ("No image can be read.", "the file is empty"),
    429: ("The server is busy.", "the queue is full; send the image again"),
    500: ("The server failed.", "the server failed; its log says why"),
    507: ("The decision could not be logged.", "the decision log cannot be written (No space left on device)"),
}
REFUSALS = _refusals(Refusal, {"source": "", "detections": []})

_GUN = {"class": "gun", "score": 0.91, "box_xyxy": [212.5, 140.0, 331.0, 228.5]}
_ALARM = {
    "source": "bag.png",
    "decision": "alarm",
    "reasons": ["opaque"],
    "score": 0.91,
    "detections": [_GUN],
    "opaque_boxes_xyxy": [[40.0, 60.0, 180.0, 200.0]],
}
_SERVED = {"model": "gema/3", "bundle": "9f2c...", "synthetic": False, "id": "5d41402abc4b-17"}
_BAG = {"unit": "bag-7", "decision": "alarm", "reasons": ["opaque"], "score": 0.91, "images": [_ALARM]}
_PICTURE = {"picture": "data:image/jpeg;base64,..."}
SCAN: Responses = {200: _response("The decision.", _ALARM | _SERVED), **REFUSALS}
UNIT: Responses = {
    200: _response("The decision.", _BAG | _SERVED),
    **_refusals(UnitRefusal, {"unit": "bag-7", "images": [], **_SERVED}),
    401: REFUSALS[401],
}
EXPLAIN: Responses = {
    200: _response("The decision, with pictures.", _ALARM | _SERVED | _PICTURE | {"heat_maps": [_GUN | _PICTURE]}),
    **REFUSALS,
}
READINESS: Responses = {
    200: _response("It is ready.", {"ready": True}),
    503: {
        "model": Readiness,
        **_response("It is compiling the model, or is full.", {"ready": False, "why": "the queue is full"}),
    },
}
