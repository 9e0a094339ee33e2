"""Describes the GPU pool on AWS ECS, from the CloudFormation stack that infra/aws.yaml makes."""

from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from threatscope.core.errors import ThreatscopeError, UsageError

SHARED_MEMORY_MIB = 4096  # The data loader's processes hand over their batches through shared memory.


def stack_outputs(stack_name: str) -> dict[str, str]:
    """Return the outputs of a stack made from infra/aws.yaml, such as `Bucket` and `Cluster`, by name."""
    try:
        stack = boto3.client("cloudformation").describe_stacks(StackName=stack_name)["Stacks"][0]
    except (BotoCoreError, ClientError) as error:
        raise ThreatscopeError(f"The stack {stack_name} cannot be read: {error}") from None
    outputs = {output["OutputKey"]: output["OutputValue"] for output in stack.get("Outputs", [])}
    if "CapacityProvider" not in outputs:
        raise ThreatscopeError(f"The stack {stack_name} is {stack['StackStatus']}, without infra/aws.yaml's outputs.")
    return outputs


def ecs_job_template(outputs: dict[str, str]) -> dict[str, Any]:
    """Return the job template of a Prefect pool that runs each stage as an ECS task with one GPU.

    `outputs` are the stack's. Secrets are named by their ARNs, so Prefect never holds one.
    """
    try:
        from prefect_aws.workers.ecs_worker import ECSWorker
    except ImportError:
        raise UsageError("An ECS pool needs prefect-aws. Install threatscope with its extra `aws`.") from None
    template = ECSWorker.get_default_base_job_template()
    secret_arn = outputs["Secret"]
    defaults = {
        "cluster": outputs["Cluster"],
        "image": outputs["Image"],
        "launch_type": "EC2",
        "capacity_provider_strategy": [{"capacityProvider": outputs["CapacityProvider"], "weight": 1, "base": 0}],
        "cpu": int(outputs["TaskCpu"]),
        "memory": int(outputs["TaskMemory"]),
        "task_role_arn": outputs["TaskRole"],
        "execution_role_arn": outputs["ExecutionRole"],
        "prefect_api_auth_string_secret_arn": f"{secret_arn}:PREFECT_API_AUTH_STRING::",
        "configure_cloudwatch_logs": True,
        "cloudwatch_logs_options": {"awslogs-group": outputs["LogGroup"], "awslogs-create-group": "false"},
    }
    for name, value in defaults.items():
        template["variables"]["properties"][name]["default"] = value
    template["job_configuration"]["task_definition"]["containerDefinitions"][0] |= {
        "resourceRequirements": [{"type": "GPU", "value": "1"}],
        "linuxParameters": {"sharedMemorySize": SHARED_MEMORY_MIB},
        "environment": [{"name": "MLFLOW_TRACKING_URI", "value": outputs["TrackingUri"]}],
        "secrets": [
            {"name": name, "valueFrom": f"{secret_arn}:{name}::"}
            for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
        ],
    }
    return template
