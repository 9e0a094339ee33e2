"""The GPU pool on ECS, with moto for AWS, and a Prefect server of this test's own on SQLite."""

import json
import re
import secrets
import sys
from contextlib import suppress

import boto3
import httpx
import pytest

from threatscope.core.environment import OFFLINE

from projects import command, free_port, small_project, started, wait_for
from team_apis import PrefectApi
from teams import listener, offline_environment

pytestmark = pytest.mark.filterwarnings("ignore:Tried to parse AWS")


@pytest.fixture
def environment(tmp_path):
    """Starts Prefect, and yields the variables that reach it. MLflow is never called, and only needs an address."""
    port = free_port()
    login = f"threatscope:{secrets.token_hex()}"

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/api/health").is_success

    with listener() as (refusing_server, _):
        variables = OFFLINE | offline_environment(refusing_server)
        variables |= {
            "PREFECT_HOME": str(tmp_path / "prefect"),
            "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
            "PREFECT_API_AUTH_STRING": login,
            "MLFLOW_TRACKING_URI": refusing_server,
        }
        server = [sys.executable, "-m", "prefect", "--no-prompt", "server", "start", "--no-ui", "--no-services"]
        server += ["--host", "127.0.0.1", "--port", port]
        with started(tmp_path, *server, PREFECT_SERVER_API_AUTH_STRING=login, **variables):
            wait_for(answers, 400, 0.5)
            yield variables


def create_stack(template, machine_image):
    subnet = boto3.client("ec2").describe_subnets()["Subnets"][0]
    boto3.client("ssm").put_parameter(Name="/image", Value=machine_image, Type="String")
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
        TemplateBody=template.read_text(),
        Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()],
        Capabilities=["CAPABILITY_IAM"],
    )


def add_instance(cluster, machine_image):
    """moto has no capacity providers, so this starts the instance that one would."""
    (instance,) = boto3.client("ec2").run_instances(ImageId=machine_image, MinCount=1, MaxCount=1)["Instances"]
    identity = json.dumps({"instanceId": instance["InstanceId"]})
    boto3.client("ecs").register_container_instance(cluster=cluster, instanceIdentityDocument=identity)


def test_on_aws_a_stage_becomes_a_gpu_task_with_no_secret_in_it(environment, s3_server, pytestconfig, tmp_path):
    machine_image = boto3.client("ec2").describe_images()["Images"][0]["ImageId"]
    create_stack(pytestconfig.rootpath / "infra" / "aws.yaml", machine_image)
    (group,) = boto3.client("autoscaling").describe_auto_scaling_groups()["AutoScalingGroups"]
    assert (group["MinSize"], group["Instances"]) == (0, [])

    project = small_project(tmp_path / "project")
    command(project.root, "git", "add", "--all")
    command(project.root, "git", "commit", "--quiet", "--message", "Start")
    prefect = PrefectApi(environment)
    prefect.post("/work_pools/", name="gpu", type="process")
    setup = ["threatscope", "team", "setup", "--aws-stack", "team"]
    assert "work-pool delete gpu" in command(project.root, *setup, check=False, **environment).stderr
    prefect.delete("/work_pools/gpu")
    command(project.root, *setup, **environment)
    bucket = re.search("s3://(.+)/dvc", (project.root / ".dvc" / "config").read_text())[1]
    assert boto3.client("s3").list_objects_v2(Bucket=bucket, Prefix="dvc/")["KeyCount"] > 60

    ecs = boto3.client("ecs")
    (cluster,) = ecs.list_clusters()["clusterArns"]
    add_instance(cluster, machine_image)
    run = prefect.submit("stage/gpu", bucket=bucket, job="0", stage="train@gema", data=[])
    worker = ["prefect", "worker", "start", "--pool", "gpu", "--run-once", "--install-policy", "never"]
    output = command(project.root, *worker, **environment).said
    task_arns = ecs.list_tasks(cluster=cluster)["taskArns"]
    assert len(task_arns) == 1, output
    (task,) = ecs.describe_tasks(cluster=cluster, tasks=task_arns)["tasks"]
    definition = ecs.describe_task_definition(taskDefinition=task["taskDefinitionArn"])["taskDefinition"]
    (container,) = definition["containerDefinitions"]
    assert container["resourceRequirements"] == [{"type": "GPU", "value": "1"}]
    secret_names = {secret["name"] for secret in container["secrets"]}
    assert {"PREFECT_API_AUTH_STRING", "MLFLOW_TRACKING_PASSWORD"} <= secret_names
    assert run in str(task)
    assert environment["PREFECT_API_AUTH_STRING"] not in str(task) + str(definition)
