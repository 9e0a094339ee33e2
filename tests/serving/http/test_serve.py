"""A real server, with two versions of a model in a real store."""

import base64
import json
import re
import shutil
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, takewhile

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from threatscope import Detector
from threatscope.config.paths import ProjectPaths
from threatscope.core.thresholds import OperatingPoint
from threatscope.pipeline.dvc import dvc
from threatscope.runtime.bundle import Bundle

from projects import DATA_STAGES, command, free_port, mlflow_server, put_in_service, run_stages, started, wait_for

TOKEN = "a token of some length"


def register_both(project):
    """The second has thresholds that nothing reaches."""
    bundle = Bundle.load(project.root / "first")
    deaf = OperatingPoint(thresholds=dict.fromkeys(bundle.manifest.classes, 1.0), basis="pfa", budget=0.05)
    for version in (bundle, bundle.with_changes(bundle.files, alarm=deaf, review=deaf)):
        version.save(project.model("gema").bundle)
        run_stages(project, "", "register")


@pytest.fixture(scope="module")
def project(trained, tmp_path_factory):
    project = ProjectPaths(tmp_path_factory.mktemp("serve") / "project")
    shutil.copytree(
        trained.root, project.root, symlinks=True, ignore=shutil.ignore_patterns("mlflow.db*", "checkpoints")
    )
    shutil.copytree(project.model("gema").bundle, project.root / "first")
    register_both(project)
    return project


@pytest.fixture(scope="module")
def images(project):
    return sorted((project.raw("xray") / "images").iterdir())[:60]


@pytest.fixture(scope="module")
def expected(project, images):
    return [result.as_json() for result in Detector.load(project.root / "first").scan(images)]


@contextmanager
def serving(project, *arguments, **environment):
    port = free_port()
    with (
        started(project.root, "threatscope", "serve", *arguments, "--port", port, **environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):

        def ready():
            assert process.poll() is None, (project.root / "process.log").read_text()
            try:
                return client.get("/ready").status_code == 200
            except httpx.TransportError:
                return False

        wait_for(ready)
        client.pid = process.pid
        yield client


@pytest.fixture(scope="module")
def server(project):
    put_in_service(project, 1)
    options = ["--shadow", "gema/2", "--queue", 4, "--upload-mib", 1, "--poll-seconds", 0.2]
    with serving(project, "gema", *options, THREATSCOPE_TOKEN=TOKEN) as client:
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        yield client


def samples(client, name):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [(sample.labels, sample.value) for family in families for sample in family.samples if sample.name == name]


def essence(result):
    detections = [
        (detection["class"], round(detection["score"], 3), *map(round, detection["box_xyxy"]))
        for detection in result["detections"]
    ]
    return result["decision"], detections


def test_python_the_command_http_and_mlflow_decide_alike(project, server, images, expected, cli, monkeypatch):
    monkeypatch.chdir(project.root)
    script = (
        "import json, sys, mlflow\n"
        "model = mlflow.pyfunc.load_model('models:/gema/1')\n"
        "print(json.dumps(model.predict([open(path, 'rb').read() for path in sys.argv[1:]])))"
    )
    ways = [
        [json.loads(line) for line in cli("scan", "gema", *images, "--json").out.splitlines()],
        [server.post("/scan?source=lane 1", content=path.read_bytes()).json() for path in images],
        [server.post("/scan", files={"file": (path.name, path.read_bytes())}).json() for path in images],
        json.loads(command(project.root, sys.executable, "-c", script, *images).stdout),
    ]
    assert {"alarm", "clear"} <= {result["decision"] for result in expected}
    for results in ways:
        assert list(map(essence, results)) == list(map(essence, expected))
    assert (ways[2][0]["source"], ways[2][0]["model"]) == (images[0].name, "gema/1")

    alarms = 2 * sum(result["decision"] == "alarm" for result in expected)
    assert ({"model": "gema/1", "decision": "alarm"}, alarms) in samples(server, "threatscope_decisions_total")
    shadowed = {
        (labels["served"], labels["decision"]) for labels, _ in samples(server, "threatscope_shadow_decisions_total")
    }
    assert ("alarm", "clear") in shadowed
    assert ({"source": "lane 1", "statistic": "brightness"}, 0) in samples(server, "threatscope_drifted")
    assert server.get("/drift").json()["sources"]["lane 1"]["images"] == len(images)


def test_a_bad_request_is_an_error_and_never_clear(server, images):
    good = images[0].read_bytes()
    for status, request in (
        (422, {"content": b""}),
        (422, {"content": good[:900]}),
        (422, {"content": good, "params": {"source": "x" * 200}}),
        (413, {"content": good + bytes(1 << 20)}),
        (413, {"content": iter([good, bytes(1 << 20)])}),
        (400, {"files": [("file", good), ("file", good)]}),
        (400, {"files": [("file", good), ("other", (None, good))]}),
        (400, {"content": good, "headers": {"Content-Type": "multipart/form-data; boundary=x"}}),
        (401, {"content": good, "headers": {"Authorization": "Bearer another"}}),
    ):
        answer = server.post("/scan", **request)
        assert (answer.status_code, answer.json()["decision"]) == (status, "error")
    bare = {path: httpx.get(server.base_url.join(path)).status_code for path in ("/metrics", "/drift", "/health", "/")}
    assert bare == {"/metrics": 401, "/drift": 401, "/health": 200, "/": 200}


def test_it_follows_the_champion_without_dropping_a_request(project, server, images, expected):
    armed = next(
        path for path, result in zip(images, expected, strict=True) if result["decision"] == "alarm"
    ).read_bytes()
    answers = set()

    def answered_by(version):
        answer = server.post("/scan", content=armed)
        answers.add((answer.status_code, answer.json()["model"], answer.json()["decision"]))
        return answer.json()["model"] == f"gema/{version}"

    for version in (2, 1):
        put_in_service(project, version)
        wait_for(lambda: answered_by(version), pause=0)  # noqa: B023
    assert answers == {(200, "gema/1", "alarm"), (200, "gema/2", "clear")}


def test_the_page_and_the_docs_need_no_other_host_and_explain_draws(server, images, expected):
    for path in ("/", "/docs"):
        addresses = re.findall(r'(?:src|href)="([^"]+)"', server.get(path).text)
        assert addresses
        assert all("//" not in address and server.get(address).is_success for address in addresses)
    path, result = next(pair for pair in zip(images, expected, strict=True) if pair[1]["decision"] == "alarm")
    answer = server.post("/explain", content=path.read_bytes()).json()
    assert (essence(answer), len(answer["heat_maps"])) == (essence(result), len(result["detections"]))
    assert base64.b64decode(answer["picture"].partition(",")[2]).startswith(b"\xff\xd8")
    by_class = server.post("/explain?method=gradcam++", content=path.read_bytes()).json()
    assert by_class["heat_maps"][0]["picture"] != answer["heat_maps"][0]["picture"]
    refused = server.post("/explain", params={"method": "other"}, content=path.read_bytes())
    assert (refused.is_client_error, refused.json()["decision"]) == (True, "error")


def test_any_address_but_loopback_needs_a_token_and_loopback_answers_to_its_own_names(project, cli):
    done = cli("serve", project.root / "first", "--host", "0.0.0.0")
    assert (done.status, "THREATSCOPE_TOKEN" in done.err) == (2, True)
    with serving(project, project.root / "first") as client:
        assert client.get("/metrics").status_code == 200
        assert client.get("/metrics", headers={"Host": "example.test"}).status_code == 401


@pytest.mark.long
def test_schemathesis_finds_no_server_error(server, tmp_path):
    options = ["--checks", "not_a_server_error,response_schema_conformance", "--seed", 0, "--max-examples", 200]
    options += ["--header", f"Authorization: Bearer {TOKEN}", "--request-timeout", 120]
    assert "/scan" in server.get("/openapi.json").json()["paths"]
    command(tmp_path, "schemathesis", "run", server.base_url.join("/openapi.json"), *options)


@pytest.mark.long
def test_under_load_a_promotion_a_rollback_and_an_outage_lose_nothing(project, images, expected, tmp_path, monkeypatch):
    port, seconds = free_port(), 280
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    run_stages(project, "", "prepare")
    dvc(project, "commit", "--force", "--quiet", "prepare", *DATA_STAGES)
    uploads, tally, ended = [path.read_bytes() for path in images], Counter(), threading.Event()
    registry = mlflow_server(tmp_path, port)
    registry.__enter__()

    def load(client):
        for turn in takewhile(lambda _: not ended.is_set(), count()):
            place, bad = turn % len(uploads), turn % 10 == 7
            answer = client.post("/scan", content=uploads[place][: 700 if bad else None])
            said = answer.json()
            when_deaf = "review" if expected[place]["reasons"] else "clear"
            wanted = "error" if bad else expected[place]["decision"] if said["model"] == "gema/1" else when_deaf
            tally[answer.status_code, said["model"], said["decision"] == wanted, bad] += 1

    try:
        register_both(project)
        command(project.root, "threatscope", "promote", "gema/1")
        with serving(project, "gema", "--poll-seconds", 1) as client, ThreadPoolExecutor(6) as pool:
            started_at, memory = time.monotonic(), psutil.Process(client.pid).memory_info
            loads = [pool.submit(load, client) for _ in range(6)]
            try:
                for version, change in ((2, ["promote", "gema/2", "--override"]), (1, ["rollback", "gema"])):
                    command(project.root, "threatscope", *change, "--reason", "under load")
                    wait_for(lambda: samples(client, "threatscope_model")[0][0]["model"] == f"gema/{version}")  # noqa: B023
                registry.__exit__(None, None, None)
                wait_for(lambda: samples(client, "threatscope_registry_up") == [({}, 0)], pause=1)
                before, answered = memory().rss, tally.total()
                time.sleep(max(60, started_at + seconds - time.monotonic()))
                grown = memory().rss - before
            finally:
                ended.set()
            for load in loads:
                load.result()
    finally:
        registry.__exit__(None, None, None)
    print(f"{tally.total():,} requests; {grown >> 10:,} KiB more memory over the last {tally.total() - answered:,}")
    assert set(tally) == {(422 if bad else 200, f"gema/{n}", True, bad) for n in (1, 2) for bad in (False, True)}
    assert tally.total() - answered > 2000
    assert grown < 20 << 20
