"""A real team on loopback: its servers, a project with a git origin, and workers in folders of their own."""

import http.server
import json
import os
import random
import shutil
import socket
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import boto3
import httpx
import psutil

from threatscope.orchestration.servers import Servers

from projects import command, editing, small_project, started, wait_for


def free_ports():
    """The first of seven that are free, as are the seven 10,000 above."""
    while True:
        first = random.SystemRandom().randrange(20_000, 22_700)
        try:
            for port in (*range(first, first + 7), *range(first + 10_000, first + 10_007)):
                socket.create_server(("127.0.0.1", port)).close()
            return first
        except OSError:
            continue


@contextmanager
def listener():
    """Yields its address, and the JSON that is posted to it. As a proxy, it refuses."""
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posts
        server.shutdown()


class Team(ExitStack):
    def __enter__(self):
        with ExitStack() as undo:
            undo.callback(self.close)
            self._start()
            undo.pop_all()
        return self

    def _start(self):
        # Not under pytest's folder, which PostgreSQL could not reach when it runs as nobody.
        self.base = Path(tempfile.mkdtemp(prefix="threatscope-team-"))
        self.base.chmod(0o711)
        if not os.environ.get("THREATSCOPE_KEEP_TEAM"):
            self.callback(shutil.rmtree, self.base, ignore_errors=True)
        self.hook, self.notices = self.enter_context(listener())
        # Prefect's server would look for a list of worker types. It gets a proxy that refuses.
        closed = {"HTTPS_PROXY": self.hook, "https_proxy": self.hook, "AWS_EC2_METADATA_DISABLED": "true"}
        closed |= dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1,localhost")
        with mock.patch.dict(os.environ, closed, PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS="5"):
            self.servers = self.enter_context(Servers(self.base / "servers", free_ports()))
        self.env = self.servers.environment | closed | {"PREFECT_HOME": str(self.base / "prefect-home")}
        auth = tuple(self.env["PREFECT_API_AUTH_STRING"].split(":"))
        self.api = self.enter_context(httpx.Client(base_url=self.env["PREFECT_API_URL"], auth=auth, timeout=60))
        self.s3 = boto3.client(
            "s3",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            region_name="us-east-1",
        )
        self.workers = {}

        self.project = small_project(self.base / "a project", network="yolov8", epochs=None, steps=2)
        lenient = {"floors": {"map50": 0.0, "pd": 0.0}, "least_threats": 1}
        with editing(self.project) as params:
            params["models"]["gema"] |= {"evaluate": {"resamples": 200}, "gate": lenient}
            # The test set has five clean images, and the model is all but untrained.
            params["models"]["gema"]["package"] |= {"alarm": {"pfa": 0.8}, "review": {"pfa": 0.8}, "confidence": 0.999}
            params["models"]["gema"]["package"]["runtime"] = "torch"
        self.shell("git", "init", "--quiet", "--bare", "--initial-branch=main", self.base / "origin.git")
        self.shell("git", "switch", "--quiet", "--force-create", "main")
        self.shell("git", "remote", "add", "origin", self.base / "origin.git")
        self.push("Start")

    def shell(self, *arguments, folder=None, check=True, **environment):
        return command(folder or self.project.root, *arguments, check=check, **self.env | environment)

    def push(self, message):
        self.shell("git", "add", "--all")
        self.shell("git", "commit", "--quiet", "--allow-empty", "--message", message)
        self.shell("git", "push", "--quiet", "origin", "main")

    def change_training(self, **settings):
        self.shell("git", "pull", "--quiet", "--no-rebase", "--no-edit", "origin", "threatscope/main")
        with editing(self.project) as params:
            params["models"]["gema"]["train"] |= settings

    def start_worker(self, pool, name):
        (folder := self.base / name).mkdir()
        worker = started(folder, "threatscope", "team", "worker", pool, "--folder", folder, **self.env)
        self.workers[name] = self.enter_context(worker)
        self.callback(self.kill_worker, name)

    def wait_for_workers(self):
        wait_for(lambda: all("started!" in (self.base / name / "process.log").read_text() for name in self.workers))

    def kill_worker(self, name):
        """It and all its children, at once, as when its machine goes."""
        if worker := self.workers.pop(name, None):
            for process in [psutil.Process(worker.pid), *psutil.Process(worker.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def post(self, path, **body):
        response = self.api.post(path, json=body).raise_for_status()
        return response.json() if response.content else None

    def deployment(self, name):
        return self.api.get(f"/deployments/name/{name}").raise_for_status().json()

    def submit(self, name, /, **parameters):
        return self.post(f"/deployments/{self.deployment(name)['id']}/create_flow_run", parameters=parameters)["id"]

    def state(self, run):
        return self.api.get(f"/flow_runs/{run}").raise_for_status().json()["state"]

    def finish(self, run, wanted="COMPLETED", seconds=420):
        wait_for(lambda: self.state(run)["type"] in (wanted, "COMPLETED", "FAILED", "CRASHED", "CANCELLED"), seconds, 1)
        assert self.state(run)["type"] == wanted, (self.state(run)["message"], self.log(run)[-3000:])
        return self.state(run)

    def runs(self, flow):
        begun = {"state": {"type": {"not_any_": ["SCHEDULED"]}}}
        found = self.post("/flow_runs/filter", flows={"name": {"any_": [flow]}}, flow_runs=begun)
        return sorted(found, key=lambda run: run["created"])

    def log(self, run):
        lines = self.post("/logs/filter", logs={"flow_run_id": {"any_": [run]}}, sort="TIMESTAMP_DESC")
        return "\n".join(line["message"] for line in reversed(lines))

    def artifacts(self, run):
        return self.post("/artifacts/filter", flow_runs={"id": {"any_": [run]}})

    def mlflow(self, path, **query):
        return self._call_mlflow("GET", path, params=query)

    def mlflow_post(self, path, **body):
        return self._call_mlflow("POST", path, json=body)

    def _call_mlflow(self, method, path, **content):
        auth = self.env["MLFLOW_TRACKING_USERNAME"], self.env["MLFLOW_TRACKING_PASSWORD"]
        url = f"{self.env['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/{path}"
        return httpx.request(method, url, auth=auth, timeout=60, **content).raise_for_status().json()

    def versions(self, name="gema"):
        found = self.mlflow("model-versions/search", filter=f"name = '{name}'").get("model_versions", [])
        return sorted(found, key=lambda version: int(version["version"]))

    def mlflow_runs(self):
        experiment = self.mlflow("experiments/get-by-name", experiment_name="threatscope")["experiment"]
        return self.mlflow_post("runs/search", experiment_ids=[experiment["experiment_id"]]).get("runs", [])

    def keys(self, prefix):
        return [one["Key"] for one in self.s3.list_objects_v2(Bucket="threatscope", Prefix=prefix).get("Contents", [])]

    @property
    def coordinator(self):
        (folder,) = (path for path in (self.base / "cpu-1" / "projects").iterdir() if path.is_dir())
        return folder
