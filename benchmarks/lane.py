"""Takes a model of people in two views from a dataset to a lane, and checks the lane's decisions and its log.

The set holds the real body scans that have both a front and a back view.
"""

import csv
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from itertools import cycle
from pathlib import Path

import httpx

from benchmarks.client import make_requests, send, server_process
from benchmarks.timing import real_data, time_command, time_in_turns
from threatscope import Project
from threatscope.serving.decision_log.search import Query, find_entries

MOST_LOG_COST = 0.05  # Of the server's images a second.
STEPS = 600
CLIENTS = 8
ROUNDS = 15
MODEL = "fer"


def run(seconds=300.0):
    """Return how many units are decided as in the report, how many answers the log lacks, and what the log costs."""
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        folder = Path(scratch)
        project = _train_on_pairs(folder)
        _ship(project, folder / "first.zip")
        report = project.evaluate(MODEL).decisions.group_by("unit", "unit_decision").agg("image")
        units = {unit: [project.root / "data/raw/body" / name for name in names] for unit, _, names in report.rows()}
        project.configure({f"models.{MODEL}.package.alarm.pfa": 0.1})
        _ship(project, folder / "second.zip")

        _install(folder, "first.zip")
        with server_process(folder, "lane", "--no-log") as (_, port), httpx.Client() as client:
            served = [_post(client, port, unit, files)["decision"] for unit, files in units.items()]
        cost = _measure_log_cost(folder, [file for files in units.values() for file in files])
        answers, failures = _load_swap_and_kill(folder, units, seconds)
        logged = {entry["id"]: entry for entry in find_entries(folder / "log", Query())}

    differing = sum(ours != theirs for ours, theirs in zip(served, report["unit_decision"], strict=True))
    lost = sum(_essence(logged.get(answer["id"], {})) != _essence(answer) for answer in answers)
    by_model = Counter(answer["model"] for answer in answers)
    return {
        "met": not (differing or lost or failures) and len(by_model) == 2 and cost["share"] < MOST_LOG_COST,
        "units": dict(Counter(served)),
        "units_that_differ_from_the_report": differing,
        "answers": dict(by_model),
        "answers_not_in_the_log": lost,
        "failures_but_for_the_kill": failures,
        "log_cost": cost,
    }


def _train_on_pairs(folder):
    """Return a project whose model is `swift`, for which the log costs the most, on the scans that have two views."""
    source = real_data() / "body"
    with (source / "boxes.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row["scan"] = re.search(r"(\d+)\.jpg", row["filename"])[1]
    views = Counter(scan for scan, _ in {(row["scan"], row["filename"]) for row in rows})
    rows = [row for row in rows if views[row["scan"]] == 2]
    (folder / "pairs").mkdir()
    for name in {row["filename"] for row in rows}:
        shutil.copyfile(source / "images" / name, folder / "pairs" / name)
    with (folder / "pairs" / "boxes.csv").open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)

    project = Project.create(folder / "project", only=["body"], images=50)
    options = {"group": "person", "unit": "scan", "context": ["HUMAN"], "rename": {"*": "object"}}
    project.add("body", folder / "pairs", best_start=False, **options)
    train = {"dataset": "body", "data": "split", "pixels": "original", "network": "swift", "steps": STEPS}
    project.configure({f"models.{MODEL}.train": train})
    return project


def _ship(project, file):
    project.reproduce()
    project.promote(MODEL, override=True, reason="A benchmark needs a champion, however weak.")
    project.ship(MODEL, file)


def _install(folder, shipment):
    time_command(folder, "threatscope", "lane", "install", shipment, "lane")


def _post(client, port, unit, files):
    parts = [("file", (file.name, file.read_bytes())) for file in files]
    response = client.post(f"http://127.0.0.1:{port}/scan/unit", params={"unit": unit}, files=parts, timeout=60)
    return response.raise_for_status().json()


def _measure_log_cost(folder, files):
    """Time a server with a log against one without, in turns."""
    requests = make_requests(3 * files)
    with (
        server_process(folder, "lane", "--log", "timed-log") as (_, logging_port),
        server_process(folder, "lane", "--no-log") as (_, plain_port),
    ):
        tasks = {"log": lambda: send(logging_port, requests), "no log": lambda: send(plain_port, requests)}
        time_in_turns(tasks, 3)  # To warm both up.
        seconds = time_in_turns(tasks, ROUNDS)
    speeds = {way: round(len(requests) / taken, 1) for way, taken in seconds.items()}
    return {"share": round(1 - seconds["no log"] / seconds["log"], 3), "images_a_second": speeds}


def _load_swap_and_kill(folder, units, seconds):
    """Return the answers that clients got, and the number of requests that failed while a server was alive.

    A new model is installed after a third of the time. After two thirds, the server is killed and started again.
    """
    answers = []
    failures = []

    def send_until_killed(port, killing):
        with httpx.Client() as client:
            for unit, files in cycle(units.items()):
                try:
                    answers.append(_post(client, port, unit, files))
                except httpx.HTTPError as error:
                    if killing.is_set():
                        return
                    failures.append(error)

    for shipment in ("second.zip", None):
        killing = threading.Event()
        with server_process(folder, "lane", "--log", "log") as (server, port), ThreadPoolExecutor(CLIENTS) as pool:
            for _ in range(CLIENTS):
                pool.submit(send_until_killed, port, killing)
            try:
                time.sleep(seconds / 3)
                if shipment:
                    _install(folder, shipment)
                    time.sleep(seconds / 3)
            finally:
                killing.set()
                server.kill()
    return answers, len(failures)


def _essence(answer):
    detections = [image["detections"] for image in answer.get("images", [])]
    return [answer.get(key) for key in ("unit", "decision", "reasons", "bundle")], detections
