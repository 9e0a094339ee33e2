"""A real team on loopback: its servers, a project with a git origin, and workers in folders of their own.

Starting a team and training with it are slow, so tests share one team, and never change its branch `main`. A test
that changes something works on a `Branch` of its own, which starts from a `Snapshot`.
"""

import copy
import http.server
import itertools
import json
import os
import random
import shutil
import socket
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import boto3
import psutil

from threatscope.config.paths import ProjectPaths
from threatscope.core.files import read_json
from threatscope.orchestration.servers import Servers

from projects import command, editing, small_project, started, wait_for
from team_apis import MlflowApi, PrefectApi

BUCKET = "threatscope"
WORKER_POOLS = {"cpu-1": "cpu", "gpu-1": "gpu", "gpu-2": "gpu"}
SETUP = ("threatscope", "team", "setup", "--gpus", 2, "--notify", "custom-webhook/hook")
LIVE_STATES = ("SCHEDULED", "PENDING", "RUNNING", "PAUSED", "CANCELLING")
SAVE_WEBHOOK_BLOCK = """
import sys
from prefect.blocks.notifications import CustomWebhookNotificationBlock as Hook
Hook(name="hook", url=sys.argv[1], json_data={"subject": "{{subject}}", "body": "{{body}}"}).save("hook")
"""
EMPTY_ALL_TABLES = """
DO $$ BEGIN
  EXECUTE (SELECT 'TRUNCATE ' || string_agg(quote_ident(tablename), ', ') FROM pg_tables WHERE schemaname = 'public');
END $$
"""


def free_ports():
    """Return the first of seven ports that are free, as are the seven 10,000 above them."""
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
    """Yield the address of a small server, and the list of the JSON that is posted to it. As a proxy, it refuses."""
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


def offline_environment(refusing_proxy):
    """Prefect's server would look for a list of worker types on the internet. These variables keep it on loopback."""
    return {
        "HTTPS_PROXY": refusing_proxy,
        "https_proxy": refusing_proxy,
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Snapshot(NamedTuple):
    """A team's state after a run. Files in the bucket are only ever added to, so they need no copy."""

    commit: str  # Of the results branch.
    mlflow_dump: Path


class Team(ExitStack):
    """The servers, and a project with the models `gema` and `other` that is pushed but not yet set up."""

    def __enter__(self):
        try:
            self._start_servers()
            self._create_project()
        except BaseException:
            self.close()
            raise
        return self

    def _start_servers(self):
        # Not under pytest's folder, which PostgreSQL could not reach when it runs as nobody.
        self.base = Path(tempfile.mkdtemp(prefix="threatscope-team-"))
        self.base.chmod(0o711)
        if not os.environ.get("THREATSCOPE_KEEP_TEAM"):
            self.callback(shutil.rmtree, self.base, ignore_errors=True)
        self.webhook, self.notices = self.enter_context(listener())
        offline = offline_environment(self.webhook)
        with mock.patch.dict(os.environ, offline, PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS="5"):
            self.servers = self.enter_context(Servers(self.base / "servers", free_ports()))
        self.secrets = read_json(self.servers.folder / "secrets.json")
        self.env = self.servers.environment | offline | {"PREFECT_HOME": str(self.base / "prefect-home")}
        self.prefect = PrefectApi(self.env)
        self.callback(self.prefect.http.close)
        self.mlflow = MlflowApi(self.env)
        self.s3 = boto3.client(
            "s3",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            region_name="us-east-1",
        )
        self.workers = {}
        self._numbers = itertools.count(1)

    def _create_project(self):
        self.project = small_project(self.base / "a project", network="yolov8", epochs=None, steps=2)
        with editing(self.project) as params:
            gema = params["models"]["gema"]
            gema["evaluate"] = {"resamples": 200}
            # The test set has five clean images, and the model is all but untrained.
            gema["gate"] = {"floors": {"map50": 0.0, "pd": 0.0}, "least_threats": 1}
            gema["package"] |= {"alarm": {"pfa": 0.8}, "review": {"pfa": 0.8}, "confidence": 0.999, "runtime": "torch"}
            params["models"]["other"] = copy.deepcopy(gema)
            params["models"]["other"]["train"]["seed"] = 1
        self.origin = self.base / "origin.git"
        self.shell("git", "init", "--quiet", "--bare", "--initial-branch=main", self.origin)
        self.shell("git", "switch", "--quiet", "--force-create", "main")
        self.shell("git", "remote", "add", "origin", self.origin)
        self.shell("git", "add", "--all")
        self.shell("git", "commit", "--quiet", "--message", "Start")
        self.shell("git", "push", "--quiet", "origin", "main")

    def set_up(self):
        """Run `team setup`, with notifications that arrive in `notices`."""
        self.shell(sys.executable, "-c", SAVE_WEBHOOK_BLOCK, self.webhook)
        self.shell(*SETUP)

    def shell(self, *arguments, folder=None, check=True, **environment):
        """Run a command with the team's variables, by default in the user's project on `main`."""
        return command(folder or self.project.root, *arguments, check=check, **self.env | environment)

    def git(self, *arguments, check=True):
        """Run git in the origin, and return what it prints."""
        return self.shell("git", *arguments, folder=self.origin, check=check).stdout.strip()

    def check(self, **environment):
        """Run `team check`, and return `RESULT: MESSAGE` for each part."""
        findings = json.loads(self.shell("threatscope", "team", "check", "--json", check=False, **environment).stdout)
        return {finding["part"]: f"{finding['result']}: {finding['message']}" for finding in findings}

    def is_up_to_date(self, folder):
        return json.loads(self.shell("dvc", "status", "--json", folder=folder).stdout) == {}

    def start_workers(self, *names):
        """Start those of the named workers that are not running, and wait until Prefect has heard from each."""
        names = [name for name in names if name not in self.workers]
        heard_before = {name: self._last_heartbeat(name) for name in names}
        for name in names:
            folder = self.base / name
            folder.mkdir(exist_ok=True)
            shutil.rmtree(folder / "stage", ignore_errors=True)  # A killed worker leaves it.
            worker = started(
                folder, "threatscope", "team", "worker", WORKER_POOLS[name], "--folder", folder, **self.env
            )
            self.workers[name] = self.enter_context(worker)
            self.callback(self.kill_worker, name)
        wait_for(lambda: all(self._last_heartbeat(name) != heard_before[name] for name in names), pause=0.5)

    def _last_heartbeat(self, name):
        workers = self.prefect.post(f"/work_pools/{WORKER_POOLS[name]}/workers/filter")
        return next((worker["last_heartbeat_time"] for worker in workers if name in worker["name"].split()), None)

    def kill_worker(self, name):
        """Kill a worker and all its children at once, as when its machine goes."""
        if worker := self.workers.pop(name, None):
            for process in [psutil.Process(worker.pid), *psutil.Process(worker.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def workers_clone(self, branch):
        """Return the project in which the CPU worker runs the deployments of a branch."""
        heads = (self.base / "cpu-1" / "projects").glob("*/.git/HEAD")
        (head,) = (head for head in heads if head.read_text().strip().endswith(f"/threatscope/{branch}"))
        return ProjectPaths(head.parent.parent)

    def keys(self, prefix):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def upload(self, folder, prefix):
        """Copy a folder's files into the bucket, and return their s3:// prefix."""
        for path in folder.rglob("*"):
            if path.is_file():
                self.s3.put_object(Bucket=BUCKET, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
        return f"s3://{BUCKET}/{prefix}"

    def wait_for_notice(self, words):
        """Wait until a notification has these words, and return its subject and body."""

        def find():
            texts = [f"{notice['subject']}\n{notice['body']}" for notice in self.notices]
            return next((text for text in texts if words in text), None)

        wait_for(find, 90, 0.2)
        return find()

    def take_snapshot(self, branch):
        dump = self.base / f"mlflow-{next(self._numbers)}.sql"
        self._run_on_mlflows_database("pg_dump", "--data-only", "--disable-triggers", "--file", dump)
        return Snapshot(self.git("rev-parse", f"threatscope/{branch}"), dump)

    def go_back_to(self, snapshot):
        """Put MLflow back as it was, and forget the jobs, the judged cases and the notifications of other tests."""
        options = ["--quiet", "--single-transaction", "--set", "ON_ERROR_STOP=1"]
        self._run_on_mlflows_database("psql", *options, "--command", EMPTY_ALL_TABLES, "--file", snapshot.mlflow_dump)
        for key in self.keys("jobs/"):
            self.s3.delete_object(Bucket=BUCKET, Key=key)
        for variable in self.prefect.post("/variables/filter"):
            self.prefect.delete(f"/variables/{variable['id']}")
        self.notices.clear()

    def _run_on_mlflows_database(self, program, *arguments):
        address = f"postgresql://threatscope@127.0.0.1:{self.servers.ports['postgres']}/mlflow"
        self.shell(program, "--dbname", address, *arguments, PGPASSWORD=self.secrets["postgres"])

    @contextmanager
    def branch_from(self, snapshot):
        """Go back to a snapshot, and yield a new branch that starts there. Its runs and deployments end with it."""
        self.start_workers(*WORKER_POOLS)
        self.go_back_to(snapshot)
        branch = Branch(self, f"test-{next(self._numbers)}", snapshot.commit)
        try:
            yield branch
        finally:
            branch.close()

    def leaked_secrets(self):
        """Return the names of the servers' passwords that are in a log, in git, in Prefect or in MLflow."""
        texts = [path.read_text(errors="replace") for path in self.base.glob("*/*.log")]
        texts.append(self.git("log", "--all", "--patch"))
        texts += [str(self.prefect.post("/deployments/filter")), str(self.mlflow.runs()), str(self.mlflow.versions())]
        for flow in ("train", "stage", "retrain"):
            texts += [str(run) + self.prefect.log(run["id"]) for run in self.prefect.runs(flow)]
        return [name for name, secret in self.secrets.items() if any(secret in text for text in texts)]


class Branch:
    """One test's own git branch, with a user's clone that has no data yet, and copies of the team's deployments."""

    def __init__(self, team, name, commit):
        self.team = team
        self.name = name
        self.project = ProjectPaths(team.base / name)
        team.git("branch", name, commit)
        team.shell("git", "clone", "--quiet", "--branch", name, team.origin, self.project.root)
        self._earlier_runs = {run["id"] for run in team.prefect.post("/flow_runs/filter")}
        self._deployments = {}

    def shell(self, *arguments, **options):
        return self.team.shell(*arguments, folder=self.project.root, **options)

    def change_training(self, **settings):
        """Change gema's `train` settings in the user's clone. `other` is dropped, so that only one model trains."""
        with editing(self.project) as params:
            params["models"].pop("other", None)
            params["models"]["gema"]["train"] |= settings

    def push(self):
        self.shell("git", "commit", "--quiet", "--all", "--message", "Change the settings")
        self.shell("git", "push", "--quiet", "origin", self.name)

    def deployment_id(self, flow):
        """Return the id of a deployment that is as `FLOW/team`, but runs this branch and has no schedule."""
        if flow not in self._deployments:
            original = self.team.prefect.deployment(f"{flow}/team")
            original["pull_steps"][0]["prefect.deployments.steps.git_clone"]["branch"] = self.name
            copied = ("flow_id", "entrypoint", "pull_steps", "parameters", "parameter_openapi_schema", "tags")
            copied += ("work_pool_name", "work_queue_name", "job_variables")
            fields = {key: original[key] for key in copied}
            self._deployments[flow] = self.team.prefect.post("/deployments/", name=self.name, **fields)["id"]
        return self._deployments[flow]

    def submit(self, flow, /, **parameters):
        self.deployment_id(flow)
        return self.team.prefect.submit(f"{flow}/{self.name}", **parameters)

    def runs(self, flow):
        """Return the runs of a flow since this branch was made, oldest first."""
        return [run for run in self.team.prefect.runs(flow) if run["id"] not in self._earlier_runs]

    @property
    def workers_clone(self):
        return self.team.workers_clone(self.name)

    def wait_for_checkpoint(self, run):
        """Wait until the run's training has a checkpoint in the bucket, and return the name of its worker."""

        def has_checkpoint():
            state = self.team.prefect.state(run)
            assert state["type"] in LIVE_STATES, state["message"]
            return any(key.endswith("history.json") for key in self.team.keys("jobs/"))

        wait_for(has_checkpoint, 300, 0.5)
        (name,) = (name for name in self.team.workers if (self.team.base / name / "stage").exists())
        return name

    def close(self):
        """Delete the deployments. If a failed test left a run going, end it with the workers, to free the queue."""
        prefect = self.team.prefect
        for deployment in self._deployments.values():
            prefect.delete(f"/deployments/{deployment}")
        live = prefect.post("/flow_runs/filter", flow_runs={"state": {"type": {"any_": LIVE_STATES}}})
        left_over = [run for run in live if run["id"] not in self._earlier_runs]
        if any(run["state_type"] != "SCHEDULED" for run in left_over):
            for name in list(self.team.workers):
                self.team.kill_worker(name)
        for run in left_over:
            prefect.http.delete(f"/flow_runs/{run['id']}")
        self.team.start_workers(*WORKER_POOLS)
