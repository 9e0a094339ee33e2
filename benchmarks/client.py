"""Starts `threatscope serve`, and sends it requests from a client that is light enough to share its cores."""

import re
import selectors
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager

from threatscope.pipeline.dvc import stage_environment

CONNECTIONS = 60


@contextmanager
def server_port(folder, model):
    """Serve `model` from `folder` during a `with` block, and yield the port."""
    with server_process(folder, model) as (_, port):
        yield port


@contextmanager
def server_process(folder, model, *options):
    """Serve `model` from `folder` during a `with` block, and yield the process and its port on loopback."""
    command = ["threatscope", "serve", model, "--port", "0", *options]
    with (
        tempfile.TemporaryDirectory() as log,  # A benchmark's decisions do not belong in the user's own log.
        subprocess.Popen(
            command, cwd=folder, env=stage_environment() | {"THREATSCOPE_LOG": log}, stderr=subprocess.PIPE, text=True
        ) as server,
    ):
        try:
            output = ""
            for line in server.stderr:
                output += line
                if line.startswith("Serving"):
                    break
            else:
                sys.exit(f"The server did not start:\n{output}")
            # A full pipe would stop the server.
            threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
            yield server, int(line.rpartition(":")[2])
        finally:
            server.terminate()


def make_requests(files):
    """Return a whole HTTP request to /scan for each image file, as bytes."""
    head = "POST /scan HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n"
    return [head.format(file.stat().st_size).encode() + file.read_bytes() for file in files]


def send(port, requests, connections=CONNECTIONS):
    """Send all requests, each connection's next as soon as it has its answer. Every answer must be 200.

    This uses bare sockets, because a client library would take cores from the server.
    """
    waiting = list(requests)
    with selectors.DefaultSelector() as selector:
        for _ in range(min(connections, len(waiting))):
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(waiting.pop())
            selector.register(connection, selectors.EVENT_READ, bytearray())
        while selector.get_map():
            for (connection, _, _, answer), _ in selector.select():
                answer += connection.recv(1 << 16)
                assert answer.startswith(b"HTTP/1.1 200"), answer
                head, _, body = answer.partition(b"\r\n\r\n")
                if not body or len(body) < int(re.search(rb"content-length: (\d+)", head)[1]):
                    continue
                answer.clear()
                if waiting:
                    connection.sendall(waiting.pop())
                else:
                    selector.unregister(connection).fileobj.close()
