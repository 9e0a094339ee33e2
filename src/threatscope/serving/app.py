"""The routes. Whatever goes wrong with an image, the answer has the same form, and its decision is `error`."""

import secrets
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from threatscope.core.results import Result
from threatscope.pages import render
from threatscope.serving import schemas
from threatscope.serving.service import Answer, Service
from threatscope.serving.uploads import upload

Source = Annotated[str, Query(max_length=100, description="The lane or camera. Drift is judged for each.")]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(
    service: Service, token: str | None = None, most_bytes: int = 64 << 20, host: str = "localhost"
) -> FastAPI:
    async def authorised(given: Bearer) -> None:
        if not (given and token and secrets.compare_digest(given.credentials.encode(), token.encode())):
            raise HTTPException(401, "the token is missing or wrong", {"WWW-Authenticate": "Bearer"})

    async def on_loopback(request: Request) -> None:
        """Or any web page could call it, under a name of its own that points to loopback."""
        if request.url.hostname not in (host, "localhost", "127.0.0.1", "::1"):
            raise HTTPException(401, "to answer under another name, as behind a proxy, set THREATSCOPE_TOKEN")

    app = FastAPIOffline(title="threatscope", redoc_url=None, swagger_ui_parameters={"validatorUrl": None})
    guarded = APIRouter(
        dependencies=[Depends(authorised if token else on_loopback)], responses={401: schemas.REFUSALS[401]}
    )
    taking: dict[str, Any] = {"openapi_extra": schemas.UPLOAD, "responses": schemas.REFUSALS}

    @guarded.post("/scan", response_model=schemas.Answer, **taking)
    async def scan(request: Request, source: Source = "default") -> Response:
        """Decide on one image."""
        with service.scans.place():
            content, name = await upload(request, most_bytes)
            return _json(await service.scan(content, name or source, source))

    @guarded.post("/explain", response_model=schemas.Explained, **taking)
    async def explain(request: Request) -> Response:
        """As /scan, with the boxes drawn and a heat map for each threat. It is slower, and counts in no metric."""
        with service.explanations.place():
            content, name = await upload(request, most_bytes)
            return _json(await service.explain(content, name or "upload"))

    @guarded.get("/drift")
    def drift() -> dict[str, Any]:
        """How each source's recent images, scores and alarms compare with the validation set's."""
        detector, recent = service.served.current
        return {"model": detector.version, **recent.report()}

    @guarded.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, bool]:
        """Whether the process answers."""
        return {"alive": True}

    @app.get("/ready", responses={503: {"description": "The model is still being compiled."}})
    async def ready(response: Response) -> dict[str, bool]:
        """Whether images are decided at full speed."""
        response.status_code = 200 if service.served.warm else 503
        return {"ready": service.served.warm}

    @app.get("/", include_in_schema=False)
    def page() -> HTMLResponse:
        return HTMLResponse(render(__file__, needs_token=bool(token)))

    async def refuse(request: Request, error: Exception) -> Response:
        status, said, headers = 500, "the server failed; its log says why", None
        if isinstance(error, HTTPException):
            status, said, headers = error.status_code, error.detail, error.headers
        elif isinstance(error, RequestValidationError):
            status, said = 422, "; ".join(f"{one['loc'][-1]}: {one['msg']}" for one in error.errors())
        service.metrics.refused.labels(status).inc()
        result = Result("", "error", [], said)
        return _json(service.answer(result) if status not in (401, 404, 405) else result.as_json(), status, headers)

    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, refuse)
    app.include_router(guarded)
    return app


def _json(answer: Answer, status: int | None = None, headers: Any = None) -> Response:
    return Response(orjson.dumps(answer), status or (422 if "error" in answer else 200), headers, "application/json")
