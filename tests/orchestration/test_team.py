"""One team's life, in order: each test goes on from where the one before left it."""

import json
import os
import re
import secrets
import socket
import sys
import time
from datetime import UTC, datetime

import boto3
import httpx
import psutil
import pytest

from threatscope.config.paths import ProjectPaths
from threatscope.core.files import read_json, sha256_of
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.sample.folders import write_sample

from projects import editing, free_port, started, wait_for
from teams import Team

pytestmark = pytest.mark.team
BLOCK = """
import sys
from prefect.blocks.notifications import CustomWebhookNotificationBlock as Hook
Hook(name="hook", url=sys.argv[1], json_data={"subject": "{{subject}}", "body": "{{body}}"}).save("hook")
"""


@pytest.fixture(scope="module")
def team():
    with Team() as team:
        team.shell(sys.executable, "-c", BLOCK, team.hook)
        team.shell("threatscope", "team", "setup", "--gpus", 2, "--notify", "custom-webhook/hook")
        for pool, name in (("cpu", "cpu-1"), ("gpu", "gpu-1"), ("gpu", "gpu-2")):
            team.start_worker(pool, name)
        team.wait_for_workers()
        yield team


def checked(team, **environment):
    done = team.shell("threatscope", "team", "check", "--json", check=False, **environment)
    return {one["part"]: f"{one['result']}: {one['message']}" for one in json.loads(done.stdout)}


def is_clean(team, folder):
    return json.loads(team.shell("dvc", "status", "--json", folder=folder).stdout) == {}


def notified(team, words):
    wait_for(lambda: any(re.search(words, f"{one['subject']}\n{one['body']}") for one in team.notices), 90, 1)


def busy_worker(team, run):
    """Once the training has a checkpoint in the bucket."""

    def has_checkpoint():
        assert team.state(run)["type"] in ("SCHEDULED", "PENDING", "RUNNING"), team.state(run)["message"]
        return any(key.endswith("history.json") for key in team.keys("jobs/"))

    wait_for(has_checkpoint, 300, 0.5)
    (name,) = (name for name in team.workers if (team.base / name / "stage").exists())
    return name


def test_setting_up_again_changes_nothing_and_the_check_says_what_to_mend(team):
    def state():
        deployments = {one["id"]: [own["id"] for own in one["schedules"]] for one in team.post("/deployments/filter")}
        automations = {one["id"] for one in team.post("/automations/filter")}
        return deployments, automations, team.keys(""), team.shell("git", "rev-parse", "origin/main").stdout

    before = state()
    team.shell("threatscope", "team", "setup", "--gpus", 2, "--notify", "custom-webhook/hook")
    assert state() == before
    assert (len(before[0]), len(before[1])) == (6, 3)
    limits = {one["name"]: one["concurrency_limit"] for one in team.post("/work_pools/filter")}
    assert (limits["gpu"], team.api.get("/work_pools/cpu/queues/pipeline").json()["concurrency_limit"]) == (2, 1)

    label = next((team.project.raw("xray") / "labels").iterdir())
    label.write_text((kept := label.read_text()) + "\n")
    assert "differs from what data/raw/xray.dvc" in team.shell("threatscope", "team", "setup", check=False).stderr
    label.write_text(kept)

    found = checked(team)
    assert [part for part, said in found.items() if said.startswith("error")] == []
    wrong = checked(team, AWS_SECRET_ACCESS_KEY="no", MLFLOW_TRACKING_PASSWORD="no", PREFECT_API_AUTH_STRING="no:no")
    for part, advice in (("remote", "AWS credentials"), ("tracking", "_PASSWORD"), ("prefect", "AUTH_STRING")):
        assert re.match(f"error: .*{advice}", wrong[part]), wrong[part]


def test_calls_without_credentials_are_refused_and_nothing_listens_beyond_loopback(team):
    urls, ports = team.servers.urls, team.servers.ports
    assert httpx.post(f"{urls['prefect']}/api/deployments/filter").status_code == 401
    assert httpx.get(f"{urls['mlflow']}/api/2.0/mlflow/registered-models/search").status_code == 401
    assert httpx.get(f"{urls['s3']}/threatscope/threatscope-team").status_code == 403
    assert httpx.get(f"http://127.0.0.1:{ports['filer']}/buckets/threatscope/threatscope-team").status_code == 401
    database = ["psql", "-w", "-h", "127.0.0.1", "-p", ports["postgres"], "-U", "threatscope", "mlflow", "-c", ""]
    assert "password" in team.shell(*database, check=False).stderr
    tops = [psutil.Process(server.process.pid) for server in team.servers.running.values()]
    ours = {own.pid for top in tops for own in (top, *top.children(True))}
    assert {one.laddr.ip for one in psutil.net_connections() if one.pid in ours and one.status == "LISTEN"} == {
        "127.0.0.1"
    }


def test_a_deployment_takes_raw_data_to_registered_models_side_by_side_on_gpu_workers(team):
    with editing(team.project) as params:
        params["models"]["other"] = json.loads(json.dumps(params["models"]["gema"]))
        params["models"]["other"]["train"]["seed"] = 1
    team.push("Add a model")
    said = team.shell("prefect", "deployment", "run", "train/team").stdout
    team.finish(run := re.search(r"UUID: (\S+)", said)[1])
    assert [len(team.versions(name)) for name in ("gema", "other")] == [1, 1]
    assert is_clean(team, team.coordinator)

    stages = team.runs("stage")
    assert {(one["name"], one["work_pool_name"]) for one in stages} == {("train@gema", "gpu"), ("train@other", "gpu")}
    assert max(one["start_time"] for one in stages) < min(one["end_time"] for one in stages)
    assert "epoch 1" in team.log(stages[0]["id"])
    assert "stage train" not in team.log(run)
    project = ProjectPaths(team.coordinator)
    raw, shards = (
        {path.stat().st_size for path in folder.glob("*.*")}
        for folder in (project.raw("xray") / "images", project.derived("xray", "original"))
    )
    for worker in ("gpu-1", "gpu-2"):
        cached = [path for path in (team.base / worker / "cache").rglob("*") if path.is_file()]
        assert shards <= {path.stat().st_size for path in cached}
        assert len(cached) < len(raw) / 2, "it got the shards, and no raw image"

    tasks = {one["name"] for one in team.post("/task_runs/filter", flow_runs={"id": {"any_": [run]}})}
    assert {"ingest@xray", "train@gema", "evaluate@other", "register"} <= tasks
    artifacts = team.artifacts(run)
    assert {"split@xray", "train@gema", "register"} <= {one["description"] for one in artifacts}
    assert any(team.versions()[0]["run_id"] in one["data"] for one in artifacts if one["type"] != "table")
    team.shell("git", "fetch", "--quiet")
    assert "train@gema" in team.shell("git", "show", "origin/threatscope/main:dvc.lock").stdout
    assert team.shell("git", "show", "origin/main:dvc.lock", check=False).returncode
    assert [key for key in team.keys("jobs/") if not key.endswith("result.json")] == []


def test_a_schedule_fires_and_with_nothing_new_trains_nothing(team):
    with editing(team.project) as params:
        del params["models"]["other"]
    team.push("Drop a model")
    deployment, trained = team.deployment("retrain/team")["id"], len(team.runs("stage"))
    schedules = f"/deployments/{deployment}/schedules"
    (schedule,) = team.api.post(schedules, json=[{"schedule": {"interval": 15}}]).raise_for_status().json()
    wait_for(lambda: team.runs("retrain"), 180, 1)
    team.api.delete(f"{schedules}/{schedule['id']}").raise_for_status()
    for waiting in team.post("/flow_runs/filter", flow_runs={"state": {"type": {"any_": ["SCHEDULED"]}}}):
        team.api.delete(f"/flow_runs/{waiting['id']}")
    run = team.runs("retrain")[0]
    team.finish(run["id"])
    assert run["auto_scheduled"]
    wait_for(lambda: "Nothing was trained" in team.log(run["id"]), 20, 1)
    assert (len(team.runs("stage")), len(team.versions())) == (trained, 1)
    notified(team, "gema/1: pass, not promoted")  # Another flow trained it, and none had judged it.


def test_new_images_retrain_and_a_pass_waits_for_approval(team):
    write_sample("xray", delivery := team.base / "delivery", 70)
    (delivery / "SYNTHETIC.md").unlink()
    for path in filter(lambda path: path.is_file(), delivery.rglob("*")):
        team.s3.upload_file(path, "threatscope", f"inbox/{path.relative_to(delivery)}")
    inboxes = [{"dataset": "xray", "source": "s3://threatscope/inbox"}]
    run = team.submit("retrain/team", inboxes=inboxes, ask=True)
    team.finish(run, "PAUSED")
    assert len(Dataset.load(ProjectPaths(team.coordinator).derived("xray", "split")).images) == 70
    assert "champion" not in str(team.mlflow("registered-models/get", name="gema"))
    notified(team, "gema/2: pass, not promoted")

    team.post(f"/flow_runs/{run}/resume", run_input={"promote": True, "approved_by": "the shift lead"})
    team.finish(run)
    record = json.loads(team.shell("threatscope", "history", "gema", "--json").stdout)
    assert (record["champion"], record["entries"][0]["reason"]) == (2, "Approved by the shift lead.")
    team.shell("git", "fetch", "--quiet")
    assert (
        json.loads(team.shell("git", "show", "origin/threatscope/main:releases/gema/000001.json").stdout)["version"]
        == 2
    )
    tracked = team.shell(
        "git", "show", f"origin/threatscope/main:releases/gema/versions/{record['bundle_sha256'][:12]}.dvc"
    )
    assert team.keys("dvc/files/md5/{}/{}".format(*re.search(r"md5: (\w\w)(\S+)", tracked.stdout).groups()))


def test_a_fresh_clone_restores_the_data_and_bundle_of_any_version(team):
    team.shell("git", "clone", "--quiet", team.base / "origin.git", clone := team.base / "clone")
    for version, source in zip(team.versions(), (team.project.raw("xray"), team.base / "delivery"), strict=True):
        restored = ProjectPaths(team.base / f"restored-{version['version']}")
        team.shell("threatscope", "restore", f"gema/{version['version']}", restored.root, folder=clone)
        got, wanted = (
            {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
            for folder in (restored.raw("xray"), source)
        )
        tags = {tag["key"]: tag["value"] for tag in version["tags"]}
        assert got == wanted
        assert sha256_of(restored.model("gema").bundle / "bundle.json") == tags["bundle_sha256"]
        assert read_json(restored.model("gema").run / "run.json")["tags"]["data_sha256"] == tags["data_sha256"]


def move_alias(team, version):
    """As the UI does."""
    team.mlflow_post("registered-models/alias", name="gema", alias="champion", version=str(version))


def alias(team):
    return int(team.mlflow("registered-models/alias", name="gema", alias="champion")["model_version"]["version"])


@pytest.fixture
def on_coordinator(team, cli, monkeypatch):
    """Runs a command with `--json` in the worker's clone, which has the data."""
    monkeypatch.chdir(team.coordinator)
    for key in ("MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"):
        monkeypatch.setenv(key, team.env[key])

    def run(*arguments):
        done = cli(*arguments, "--json")
        assert done.out, done.err
        return json.loads(done.out)

    return run


def test_a_lane_serves_only_what_the_record_names_whatever_is_done_in_mlflows_ui(team, on_coordinator):
    reader = {"MLFLOW_TRACKING_USERNAME": "lane", "MLFLOW_TRACKING_PASSWORD": secrets.token_hex()}
    team.mlflow_post("users/create", username="lane", password=reader["MLFLOW_TRACKING_PASSWORD"])
    (lane := team.base / "lane").mkdir()
    port, address = free_port(), {"MLFLOW_TRACKING_URI": team.env["MLFLOW_TRACKING_URI"]}

    def log():
        return (lane / "process.log").read_text()

    def served():
        image = (team.project.raw("xray") / "images" / "bag_0001.jpg").read_bytes()
        return httpx.post(f"http://127.0.0.1:{port}/scan", content=image, timeout=120).json()["model"]

    def logged(words):
        wait_for(lambda: words in log() or server.poll() is not None, pause=0.5)
        assert words in log(), log()

    options = "--port", port, "--poll-seconds", 2
    with started(lane, "threatscope", "serve", "gema", *options, **address, **reader) as server:
        # The Promote button copies another model's version, and the alias is set on it.
        original = {key: team.versions("other")[0][key] for key in ("run_id", "tags")}
        copy = team.mlflow_post("model-versions/create", name="gema", source="models:/other/1", **original)
        assert copy["model_version"]["version"] == "3"
        logged("Serving gema/2")
        move_alias(team, 3)
        logged("cannot be corrected from here")
        assert (served(), alias(team)) == ("gema/2", 3), "its account may only read"

        judged = on_coordinator("promote", "gema")
        assert (judged["version"], judged["promoted"], alias(team)) == (3, False, 2)
        assert [rival["name"] for rival in judged["comparisons"]] == ["gema/2"]
        tags = {tag["key"]: tag["value"] for tag in team.versions()[2]["tags"]}
        assert (tags["verdict"], "Blocked by" in tags["verdict_why"]) == (judged["verdict"], True)

        move_alias(team, 3)  # On the refused version.
        moment = datetime.now(UTC).isoformat()
        then = on_coordinator("history", "gema", "--at", moment)
        assert (then["champion"], then["certain"], alias(team), served()) == (2, True, 2, "gema/2")
        assert "is now" not in log()
    assert [(entry["action"], entry["version"]) for entry in on_coordinator("history", "gema")["entries"]] == [
        ("promote", 2),
        ("requested", 3),
        ("refused", 3),
        ("requested", 3),
    ]
    assert ("gema/3" in log(), alias(team)) == (False, 2)


@pytest.mark.long
def test_the_nightly_flow_judges_a_request_and_leaves_a_withdrawn_challenger_alone(team, on_coordinator):
    for version in (1, 2):
        on_coordinator("promote", f"gema/{version}", "--override", "--reason", "A drill")
    on_coordinator("rollback", "gema")
    move_alias(team, 3)
    team.finish(run := team.submit("retrain/team", may_promote=["gema"]))
    record = on_coordinator("history", "gema")
    assert [(entry["action"], entry["version"]) for entry in record["entries"][-2:]] == [
        ("requested", 3),
        ("refused", 3),
    ]
    assert (record["champion"], alias(team), record["entries"][-1]["reason"]) == (1, 1, "Requested in MLflow")
    assert not [one for one in team.artifacts(run) if "gema/2" in one["description"]]


def test_an_emptied_remote_is_an_error_that_notifies(team):
    marker = {"Bucket": "threatscope", "Key": "threatscope-team"}
    team.s3.delete_object(**marker)
    try:
        assert "is empty, or is not the team's" in team.finish(team.submit("validate/team"), "FAILED")["message"]
    finally:
        team.s3.put_object(**marker, Body=b"")
    notified(team, "validate: Failed")


@pytest.mark.long
def test_another_worker_continues_a_dead_ones_training(team):
    team.change_training(steps=None, minutes=0.4)
    team.push("Train for longer")
    versions, runs, run = len(team.versions()), len(team.mlflow_runs()), team.submit("train/team")
    team.kill_worker(busy_worker(team, run))
    dead = team.runs("stage")[-1]["id"]
    team.finish(dead, "CRASHED", 180)
    team.finish(run)
    assert "continuing after epoch" in team.log(team.runs("stage")[-1]["id"])
    assert (len(team.versions()), len(team.mlflow_runs())) == (versions + 1, runs + 1)
    assert team.post("/work_pools/gpu/concurrency_status")["active_slots"] == 0
    assert is_clean(team, team.coordinator)


@pytest.mark.long
def test_cancelling_leaves_no_process_behind(team):
    team.change_training(steps=None, minutes=10)
    team.push("Train for too long")
    run = team.submit("train/team")
    worker = psutil.Process(team.workers[busy_worker(team, run)].pid)
    children = worker.children(True) + psutil.Process(team.workers["cpu-1"].pid).children(True)
    working = [one for one in children if "resource_tracker" not in " ".join(one.cmdline())]
    assert any("stage train" in " ".join(one.cmdline()) for one in working)
    team.shell("prefect", "flow-run", "cancel", run)
    for cancelled in (run, team.runs("stage")[-1]["id"]):
        team.finish(cancelled, "CANCELLED", 120)
    wait_for(lambda: not [one for one in working if one.is_running() and one.status() != "zombie"], 60, 1)
    for key in team.keys("jobs/"):
        team.s3.delete_object(Bucket="threatscope", Key=key)


@pytest.mark.long
def test_s3_and_mlflow_going_down_for_30_seconds_loses_nothing(team):
    def outage(name):
        team.servers.running.pop(name).end()
        time.sleep(30)
        team.servers.start(name)

    team.change_training(steps=None, minutes=0.25, seed=2)
    team.push("Train through an outage")
    versions, run = len(team.versions()), team.submit("train/team")
    busy_worker(team, run)
    outage("s3")
    wait_for(lambda: "stage evaluate" in team.log(run), 300, 0.5)
    outage("mlflow")
    team.finish(run)
    assert len(team.versions()) == versions + 1
    curve = team.mlflow(
        "metrics/get-history", run_id=team.versions()[-1]["run_id"], metric_key="box_loss", max_results=999
    )
    history = read_json(ProjectPaths(team.coordinator).model("gema").run / "history.json")
    assert sorted(one["step"] for one in curve["metrics"]) == [epoch["epoch"] for epoch in history]
    assert json.loads(team.shell("dvc", "status", "--cloud", "--json", folder=team.coordinator).stdout) == {}


@pytest.mark.long
def test_two_runs_at_once_train_once_and_failed_validation_is_not_retried(team):
    team.change_training(steps=2, minutes=None, seed=3)
    team.push("Train briefly")
    trained, inboxes = len(team.runs("stage")), [{"dataset": "xray", "source": "s3://threatscope/inbox"}]
    for run in [team.submit("retrain/team", inboxes=inboxes), team.submit("train/team")]:
        team.finish(run)
    assert len(team.runs("stage")) == trained + 1
    assert is_clean(team, team.coordinator)

    recorded = team.shell("git", "ls-remote", "origin").stdout
    team.s3.put_object(Bucket="threatscope", Key="inbox/images/broken.jpg", Body=b"no image")
    team.s3.put_object(Bucket="threatscope", Key="inbox/labels/broken.txt", Body=b"")
    run = team.submit("retrain/team", inboxes=inboxes)
    assert "broken.jpg" in team.finish(run, "FAILED")["message"]
    (validation,) = team.post(
        "/task_runs/filter", flow_runs={"id": {"any_": [run]}}, task_runs={"name": {"any_": ["validate@xray"]}}
    )
    assert validation["run_count"] == 1
    assert team.shell("git", "ls-remote", "origin").stdout == recorded


@pytest.mark.long
def test_uncommitted_changes_travel_from_a_users_folder_and_are_refused_by_setup(team):
    team.change_training(lr=0.00123, weights="donor")
    team.shell("cp", "-r", ProjectPaths(team.base / "restored-1").model("gema").bundle, "donor")
    team.shell("dvc", "pull", "--force")
    assert "uncommitted changes: params.yaml" in team.shell("threatscope", "team", "setup", check=False).stderr
    trained = len(team.runs("stage"))
    team.shell(sys.executable, "flows/pipeline.py")
    record = read_json(team.project.model("gema").run / "run.json")
    assert (len(team.runs("stage")), record["params"]["lr"]) == (trained + 1, "0.00123")
    assert record["results"]["carried"] > 0.9
    assert record["tags"]["mlflow.source.git.commit"] == team.project.commit
    assert is_clean(team, team.project.root)


@pytest.mark.long
def test_a_study_runs_on_the_pool_and_drift_is_reported(team):
    trained = len(team.runs("stage"))
    run = team.submit("study/team", name="rates", model="gema", vary={"lr": [0.001, 0.002]}, seeds=1)
    team.finish(run)
    assert len(team.runs("stage")) == trained + 2
    assert "Study rates" in {one["description"] for one in team.artifacts(run)}

    write_sample("photos", photos := team.base / "photos", 60)
    sources = [str(photos / "images"), str(team.base / "delivery" / "images")]
    team.finish(team.submit("drift/team", model="gema", sources=sources))
    notified(team, "photos/images: .*brightness")
    assert not [one for one in team.notices if "delivery" in one["body"]]


@pytest.mark.long
def test_the_servers_can_be_used_through_the_tls_proxy(team, pytestconfig):
    for port in (4300, 4301, 4302):
        socket.create_server(("127.0.0.1", port)).close()  # They are free, so what answers there is ours.
    (home := team.base / "caddy").mkdir()
    upstreams = {f"{name.upper()}_UPSTREAM": url for name, url in team.servers.urls.items()}
    settings = {
        "TEAM_HOST": "localhost",
        "TEAM_BIND": "127.0.0.1",
        "XDG_DATA_HOME": str(home),
        "XDG_CONFIG_HOME": str(home),
    }
    with started(
        home, "caddy", "run", "--config", pytestconfig.rootpath / "infra" / "Caddyfile", **upstreams, **settings
    ):
        wait_for(lambda: "certificate obtained" in (home / "process.log").read_text())
        authority = str(home / "caddy" / "pki" / "authorities" / "local" / "root.crt")
        found = checked(
            team,
            PREFECT_API_URL="https://localhost:4300/api",
            MLFLOW_TRACKING_URI="https://localhost:4301",
            AWS_ENDPOINT_URL="https://localhost:4302",
            **dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"), authority),
        )
    assert [found[part][:2] for part in ("remote", "tracking", "prefect")] == ["ok"] * 3, found


@pytest.mark.filterwarnings("ignore:Tried to parse AWS")
def test_on_aws_a_stage_becomes_a_gpu_task_with_no_secret_in_it(team, s3_server, pytestconfig):
    ec2, ecs, aws = boto3.client("ec2"), boto3.client("ecs"), {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}
    subnet, image = ec2.describe_subnets()["Subnets"][0], ec2.describe_images()["Images"][0]["ImageId"]
    boto3.client("ssm").put_parameter(Name="/image", Value=image, Type="String")
    parameters = {
        "Image": "threatscope",
        "Vpc": subnet["VpcId"],
        "Subnets": subnet["SubnetId"],
        "PrefectApiUrl": "https://team.test:4300/api",
        "TrackingUri": "https://team.test:4301",
        "SecretArn": "arn:aws:secretsmanager:us-east-1:123456789012:secret:team",
        "MachineImage": "/image",
        "TaskMemory": "2048",  # All that moto's instances have.
    }
    boto3.client("cloudformation").create_stack(
        StackName="team",
        TemplateBody=(pytestconfig.rootpath / "infra" / "aws.yaml").read_text(),
        Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()],
        Capabilities=["CAPABILITY_IAM"],
    )
    (group,) = boto3.client("autoscaling").describe_auto_scaling_groups()["AutoScalingGroups"]
    assert (group["MinSize"], group["Instances"]) == (0, [])

    for name in list(team.workers):
        team.kill_worker(name)
    team.push("Move to AWS")
    setup = ["threatscope", "team", "setup", "--aws-stack", "team"]
    assert "work-pool delete gpu" in team.shell(*setup, check=False, **aws).stderr
    team.api.delete("/work_pools/gpu").raise_for_status()
    team.shell(*setup, **aws)
    bucket = re.search("s3://(.+)/dvc", (team.project.root / ".dvc" / "config").read_text())[1]
    assert boto3.client("s3").list_objects_v2(Bucket=bucket, Prefix="dvc/")["KeyCount"] > 60

    # moto has no capacity providers, so the instance that one would start is started here.
    (cluster,) = ecs.list_clusters()["clusterArns"]
    instance = ec2.run_instances(ImageId=image, MinCount=1, MaxCount=1)["Instances"][0]["InstanceId"]
    ecs.register_container_instance(cluster=cluster, instanceIdentityDocument=json.dumps({"instanceId": instance}))
    run = team.submit("stage/gpu", bucket=bucket, job="0", stage="train@gema", data=[])
    said = team.shell(
        "prefect", "worker", "start", "--pool", "gpu", "--run-once", "--install-policy", "never", **aws
    ).said
    tasks = ecs.describe_tasks(cluster=cluster, tasks=ecs.list_tasks(cluster=cluster)["taskArns"] or ["none"])["tasks"]
    assert len(tasks) == 1, said
    definition = ecs.describe_task_definition(taskDefinition=tasks[0]["taskDefinitionArn"])["taskDefinition"]
    (container,) = definition["containerDefinitions"]
    assert container["resourceRequirements"] == [{"type": "GPU", "value": "1"}]
    assert {"PREFECT_API_AUTH_STRING", "MLFLOW_TRACKING_PASSWORD"} <= {one["name"] for one in container["secrets"]}
    assert run in str(tasks)
    assert team.env["PREFECT_API_AUTH_STRING"] not in str(tasks) + str(definition)


def test_no_secret_is_in_git_logs_prefect_or_mlflow(team):
    texts = [path.read_text(errors="replace") for path in team.base.glob("*/*.log")]
    texts += [team.shell("git", "log", "--all", "--patch", folder=team.base / "origin.git").stdout]
    texts += [str(team.post("/deployments/filter")), str(team.mlflow_runs()), str(team.versions())]
    texts += [str(run) + team.log(run["id"]) for flow in ("train", "stage", "retrain") for run in team.runs(flow)]
    for secret in read_json(team.servers.folder / "secrets.json").values():
        assert not any(secret in text for text in texts)
    assert {(team.servers.folder / name).stat().st_mode & 0o77 for name in ("secrets.json", "team.env")} == {0}
