"""Serves MLflow's web UI on a project's store, for `threatscope ui`."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.release.audit_log.record import Record
from threatscope.release.registry.runs import runs_table_url, server_ui_url
from threatscope.release.registry.store import NO_POOL, POOL_VARIABLE, Store

HOST = "127.0.0.1"
POLL_SECONDS = 2


def show_ui(project: ProjectPaths, params: Params, port: int, announce: Callable[[str], None]) -> None:
    """Call `announce` with the link to the runs. Unless the store is a server, serve its pages until interrupted.

    Meanwhile an alias that is moved on those pages is entered as a request, and put back.
    """
    store = Store(project, params.tracking)
    is_server = store.uri.startswith(("http://", "https://"))
    with store.translate_errors():
        link = runs_table_url(store, server_ui_url(store) if is_server else f"http://{HOST}:{port}")
    if is_server:
        announce(link)
        return
    if _is_listening(port):
        raise UsageError(f"Port {port} is in use. Choose another with --port.")
    records = [Record(project, params.tracking, name) for name in params.models]
    _refresh_records(records)

    with _start_server(store, port) as server:
        try:
            is_announced = False
            while server.poll() is None:
                if not is_announced and _is_listening(port):
                    announce(link)
                    is_announced = True
                _refresh_records(records)
                with suppress(subprocess.TimeoutExpired):
                    server.wait(POLL_SECONDS)
        finally:
            server.terminate()
    if server.returncode:
        raise ThreatscopeError("MLflow's server has stopped, for the reason above.")


def _start_server(store: Store, port: int) -> subprocess.Popen[bytes]:
    """Start `mlflow ui` on loopback. It writes to standard error, because standard output is kept for results."""
    command = [sys.executable, "-m", "mlflow", "ui", "--host", HOST, "--port", str(port), "--workers", "1"]
    settings = {"MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    if store.database:
        settings[POOL_VARIABLE] = NO_POOL
    return subprocess.Popen(command, cwd=store.project.root, env=os.environ | settings, stdout=sys.stderr)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _refresh_records(records: list[Record]) -> None:
    """Enter any moved alias as a request, and put it back. A damaged record does not stop the UI."""
    for record in records:
        try:
            record.refresh()
        except ThreatscopeError as error:
            record.warn_once(str(error))
