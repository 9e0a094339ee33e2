"""Starts the HTTP server. It listens on loopback only, unless there is a token."""

import ipaddress
import logging
import os
import socket
from contextlib import nullcontext
from pathlib import Path

import uvicorn

from threatscope.core.errors import UsageError
from threatscope.serving.decision_log.writer import DecisionLog
from threatscope.serving.http.app import create_app
from threatscope.serving.http.limits import Limits
from threatscope.serving.http.service import Service

logger = logging.getLogger(__name__)

# The token is in the environment, because any user of a machine can read a command's arguments.
TOKEN_VARIABLE = "THREATSCOPE_TOKEN"
SHORTEST_TOKEN = 16  # In characters.
KEEP_ALIVE_SECONDS = 75


def serve(
    model: str,
    host: str,
    port: int,
    *,
    limits: Limits,
    poll_seconds: float,
    shadow: str | None,
    views: int | None,
    log_folder: Path | None,
) -> None:
    """Serve `model` until the process is stopped, and look its name up again every `poll_seconds`.

    Port 0 takes any free port. `shadow` is a second model, whose decisions are only counted. `views` is how many views
    a unit has, if not as many as the bundle says. Without a `log_folder`, no decision log is kept.
    """
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None  # No header can carry the line end of a secret's file.
    family, *_, address = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
    if token and len(token) < SHORTEST_TOKEN:
        raise UsageError(
            f"{TOKEN_VARIABLE} needs at least {SHORTEST_TOKEN} characters. `openssl rand -hex 24` makes one."
        )
    if not token and not ipaddress.ip_address(address[0]).is_loopback:
        raise UsageError(
            f"{host} can be reached from other machines. Set {TOKEN_VARIABLE}, which callers must then send."
        )
    url_host = f"[{host}]" if ":" in host else host
    with (
        socket.create_server(address, family=family, backlog=2048) as listener,
        DecisionLog(log_folder) if log_folder else nullcontext() as log,
    ):
        service = Service(model, shadow, limits, views)
        app = create_app(service, token, host, log)
        logger.info(
            f"Serving {service.served.current.detector.version} at http://{url_host}:{listener.getsockname()[1]}"
        )
        with service.reload_models(poll_seconds):
            config = uvicorn.Config(app, log_level="warning", ws="none", timeout_keep_alive=KEEP_ALIVE_SECONDS)
            uvicorn.Server(config).run([listener])
