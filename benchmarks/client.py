"""`threatscope serve`, and a client that is light enough to share its cores."""

import re
import selectors
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

from threatscope.pipeline.dvc import stage_environment

CONNECTIONS = 60


@contextmanager
def serving(folder, model):
    """Gives its port."""
    with server_process(folder, model) as (_, port):
        yield port


@contextmanager
def server_process(folder, model):
    """Gives the process and its port, which is on loopback."""
    command = ["threatscope", "serve", model, "--port", "0"]
    with subprocess.Popen(command, cwd=folder, env=stage_environment(), stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            for line in server.stderr:
                said += line
                if line.startswith("Serving"):
                    break
            else:
                sys.exit(f"The server did not start:\n{said}")
            # A full pipe would stop the server.
            threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
            yield server, int(line.rpartition(":")[2])
        finally:
            server.terminate()


def requests_for(files):
    head = "POST /scan HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n"
    return [head.format(file.stat().st_size).encode() + file.read_bytes() for file in files]


def send(port, requests, connections=CONNECTIONS):
    """Each connection sends its next when it has its answer. A client library would take cores from the server."""
    waiting = list(requests)
    with selectors.DefaultSelector() as selector:
        for _ in range(min(connections, len(waiting))):
            (connection := socket.create_connection(("127.0.0.1", port))).sendall(waiting.pop())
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
