"""What the OpenAPI document says of requests and answers."""

from typing import Any

from pydantic import BaseModel, Field

from threatscope.core.decision import Decision


class Detection(BaseModel):
    name: str = Field(alias="class")
    score: float
    box_xyxy: list[float] = Field(description="Pixel corners in the upright original image.")
    polygons: list[list[float]] | None = Field(None, description="From a network with masks.")


class Answer(BaseModel):
    source: str = Field(description="The file's name, or else the `source` that was given.")
    decision: Decision = Field(description="Always `error` unless the status is 200.")
    detections: list[Detection]
    error: str | None = None
    model: str | None = Field(None, description="The version that decided, such as gema/3.")
    bundle: str | None = Field(None, description="Its bundle's SHA-256.")
    synthetic: bool | None = Field(None, description="Whether it was trained on the generated sample.")


class HeatMap(Detection):
    picture: str


class Explained(Answer):
    picture: str = Field(description="The image with its boxes, as a data URI.")
    heat_maps: list[HeatMap]


_FILE = {"type": "string", "format": "binary"}
UPLOAD: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE}, "required": ["file"]}},
            "application/octet-stream": {"schema": _FILE},
        },
    }
}
REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Answer, "description": description}
    for status, description in {
        400: "The form does not hold exactly one file.",
        401: "The token is missing or wrong.",
        408: "The upload took too long.",
        413: "The upload is too large.",
        422: "The image cannot be read.",
        429: "The queue is full.",
    }.items()
}
