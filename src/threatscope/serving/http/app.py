"""The server's routes. Whatever goes wrong with an image, the answer has the usual form, with the decision `error`."""

import asyncio
import os
import secrets
from collections.abc import Coroutine
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

import orjson
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BeforeValidator
from starlette.exceptions import HTTPException

from threatscope.core.decision import REASONS
from threatscope.core.pages import render
from threatscope.core.results import Result
from threatscope.core.units import UnitResult
from threatscope.io.dicos.identity import Identity, is_dicos
from threatscope.runtime.explanations import DEFAULT_METHOD, HeatMapMethod
from threatscope.runtime.view_marks import identify
from threatscope.serving.decision_log.entries import withheld_message
from threatscope.serving.decision_log.writer import DecisionLog, LogError
from threatscope.serving.http import schemas
from threatscope.serving.http.answers import ImageAnswer, UnitAnswer
from threatscope.serving.http.limits import MOST_VIEWS
from threatscope.serving.http.service import Service
from threatscope.serving.http.uploads import CLIENT_GONE, Upload
from threatscope.serving.threat_reports import encode_threat_report, unit_name

DEFAULT_SOURCE = "default"
LONGEST_NAME = 100
UNIT_PATH = "/scan/unit"
DICOM_TYPE = "application/dicom"
LOG_FAILED = 507

Answer = ImageAnswer | UnitAnswer
AnyAnswer = TypeVar("AnyAnswer", ImageAnswer, UnitAnswer)
Source = Annotated[str, Query(max_length=LONGEST_NAME, description="The lane or camera. Drift is judged for each.")]
Unit = Annotated[str, Query(max_length=LONGEST_NAME, description="The bag's name, by which the log finds it.")]
Method = Annotated[
    HeatMapMethod,
    BeforeValidator(lambda text: text.replace(" ", "+")),  # A plus sign that is typed into an address means a space.
    Query(description="layercam shows the evidence for one detection, and gradcam++ for its class."),
]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(
    service: Service, token: str | None = None, host: str = "localhost", log: DecisionLog | None = None
) -> FastAPI:
    """Return the web application for a service. Each answer about an image is in `log` before it is sent.

    With a `token`, callers must send it. Without one, they must address the server as `host` or by a name of loopback.
    """

    async def require_token(bearer: Bearer) -> None:
        if not (bearer and token and _is_token(bearer.credentials, token)):
            raise HTTPException(401, "the token is missing or wrong", {"WWW-Authenticate": "Bearer"})

    async def require_loopback_name(request: Request) -> None:
        """Refuse other host names. Any web page could otherwise point its own name at loopback, and call us."""
        if request.url.hostname not in (host, "localhost", "127.0.0.1", "::1"):
            raise HTTPException(401, "to answer under another name, as behind a proxy, set THREATSCOPE_TOKEN")

    app = FastAPIOffline(title="threatscope", redoc_url=None, swagger_ui_parameters={"validatorUrl": None})
    guarded = APIRouter(
        dependencies=[Depends(require_token if token else require_loopback_name)],
        responses={401: schemas.REFUSALS[401]},
    )

    service.metrics.log_up.set_function(lambda: log is not None and log.problem is None)

    def record(request: Request, answer: Answer) -> dict[str, Any]:
        """Log an answer, and return its JSON with the id of its entry. Raises a 507 if it cannot be logged."""
        if log is None:
            return answer.as_json()
        asked = {"path": request.scope["path"], "sender": _name_in_query(request, "source")}
        try:
            entry_id = log.append(answer.as_entry() | asked)
        except LogError as error:
            raise HTTPException(LOG_FAILED, withheld_message(error, answer.result.decision)) from None
        return answer.as_json() | {"id": entry_id}

    @guarded.post("/scan", response_model=schemas.Answer, responses=schemas.SCAN, openapi_extra=schemas.UPLOAD)
    async def scan(request: Request, source: Source = DEFAULT_SOURCE) -> Response:
        """Decide on one image."""
        if "unit" in request.query_params:
            raise HTTPException(400, f"this route decides on one image; send all the views of a unit to {UNIT_PATH}")
        async with service.uploads.receive(request, source) as (upload,):
            return _json_response(record(request, await _while_connected(request, service.scan(upload, source))))

    @guarded.post(UNIT_PATH, response_model=schemas.UnitAnswer, responses=schemas.UNIT, openapi_extra=schemas.VIEWS)
    async def scan_unit(request: Request, unit: Unit = "", source: Source = DEFAULT_SOURCE) -> Response:
        """Decide on all the views of one bag or person. With `Accept: application/dicom`, answer in DICOS."""
        started = datetime.now(UTC)
        async with service.uploads.receive(request, source, MOST_VIEWS) as uploads:
            identities = await _identify_all(uploads)
            name = unit or next((unit_name(identity) for identity in identities if identity), "")
            answer = await _while_connected(request, service.scan_unit(uploads, name, source, identities))
        if DICOM_TYPE not in request.headers.get("accept", "").lower():
            return _json_response(record(request, answer))
        report = await asyncio.to_thread(encode_threat_report, answer.result, identities, answer.detector, started)
        content = record(request, answer)
        headers = {"X-Decision-Id": content["id"]} if "id" in content else None
        return Response(report, _status_of(content), headers, DICOM_TYPE)

    @guarded.post("/explain", response_model=schemas.Explained, responses=schemas.EXPLAIN, openapi_extra=schemas.UPLOAD)
    async def explain(request: Request, method: Method = DEFAULT_METHOD) -> Response:
        """As /scan, with the boxes drawn and a heat map for each threat. It is slower, and counts in no metric."""
        async with service.uploads.receive(request, "upload") as (upload,):
            return _json_response(record(request, await _while_connected(request, service.explain(upload, method))))

    @guarded.get("/drift")
    def drift() -> dict[str, Any]:
        """How each source's recent images, scores and alarms compare with the validation set's."""
        detector, monitor = service.served.current
        return {"model": detector.version, **monitor.report()}

    @guarded.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def metrics() -> Response:
        """Counts and timings, in Prometheus's format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, bool]:
        """Whether the process answers."""
        return {"alive": True}

    @app.get("/ready", response_model=schemas.Readiness, responses=schemas.READINESS)
    async def ready() -> Response:
        """Whether an ordinary image that came now would be taken, and decided at full speed."""
        if log and not log.is_writable():
            return _json_response({"ready": False, "why": log.problem}, 503)
        if why := service.why_not_ready():
            return _json_response({"ready": False, "why": why}, 503)
        return _json_response({"ready": True})

    @app.get("/", include_in_schema=False)
    def page() -> HTMLResponse:
        upload_mib = service.limits.upload_mib
        return HTMLResponse(render(__file__, needs_token=bool(token), upload_mib=upload_mib, reasons=REASONS))

    async def refuse(request: Request, error: Exception) -> Response:
        """Answer any failure with the decision `error`."""
        status, message = _status_and_message(error)
        service.metrics.refused.labels(status).inc()
        headers = error.headers if isinstance(error, HTTPException) else None
        result = Result("", "error", [], message)
        # These statuses can reach a caller without the token, who must neither learn the model nor fill the log.
        if status in (401, 404, 405):
            return _json_response(result.as_json(), status, headers)
        detector = service.served.current.detector
        answer: Answer = ImageAnswer(result, detector)
        if request.scope["path"] == UNIT_PATH:
            answer = UnitAnswer(UnitResult(_name_in_query(request, "unit"), "error", [], error=message), detector, [])
        try:
            return _json_response(record(request, answer), status, headers)
        except HTTPException:  # The refusal stands without an entry.
            return _json_response(answer.as_json(), status, headers)

    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, refuse)
    app.include_router(guarded)
    return app


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        return 422, "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
    return 500, "the server failed; its log says why"


def _name_in_query(request: Request, key: str) -> str:
    """Return a name that the address gives, cut to length, because that of a refused request was never checked."""
    return request.query_params.get(key, "")[:LONGEST_NAME]


async def _identify_all(uploads: list[Upload]) -> list[Identity | None]:
    """Return what each upload says of itself, if it is DICOS. Those headers are read in a thread."""
    return [await asyncio.to_thread(identify, each.content) if is_dicos(each.content) else None for each in uploads]


def _is_token(credentials: str, token: str) -> bool:
    """Return whether a header's credentials are the token, comparing in constant time.

    Headers are read as Latin-1, and clients send a token that is not ASCII either in that or in UTF-8.
    """
    spellings = token, os.fsencode(token).decode("latin-1").strip()
    return any(secrets.compare_digest(os.fsencode(credentials), os.fsencode(spelling)) for spelling in spellings)


async def _while_connected(request: Request, work: Coroutine[Any, Any, AnyAnswer]) -> AnyAnswer:
    """Return the answer of `work`, or cancel it if the client hangs up first. The body must have been read."""
    answer = asyncio.create_task(work)
    hang_up = asyncio.ensure_future(request.receive())  # After the body, the only message is a disconnect.
    try:
        await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise HTTPException(CLIENT_GONE, "the client has gone")
        return answer.result()
    finally:
        answer.cancel()
        hang_up.cancel()


def _status_of(content: dict[str, Any]) -> int:
    return 422 if "error" in content else 200


def _json_response(content: dict[str, Any], status: int | None = None, headers: Any = None) -> Response:
    return Response(orjson.dumps(content), status or _status_of(content), headers, "application/json")
