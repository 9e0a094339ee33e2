"""`threatscope team setup`: prepares Prefect, the bucket and MLflow for a project. It is safe to run it again."""

import asyncio
import logging
import subprocess
import sys
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker

from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import sqlite_uri, tracking_server
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.orchestration.aws import ecs_job_template, stack_outputs
from threatscope.orchestration.bucket import REMOTE, Bucket
from threatscope.orchestration.events import team_automations
from threatscope.orchestration.git import commit_as_user, git, uncommitted_files
from threatscope.orchestration.origin import Origin, require_pushed
from threatscope.orchestration.prefect_server import CPU_POOL, GPU_POOL, PIPELINE_QUEUE, translate_prefect_errors
from threatscope.pipeline.dvc import dvc, stage_environment

logger = logging.getLogger(__name__)

DEFAULT_BUCKET = "threatscope"
S3_ATTEMPTS = 3  # Someone is waiting for this command, so an outage is reported soon.
CHARACTERS_IN_ERROR = 1500  # Of the end of Prefect's output.
_DVC_CONFIG = ".dvc/config"


def set_up_team(
    project: ProjectPaths,
    params: Params,
    *,
    bucket_name: str | None,
    gpus: int,
    notify: str | None,
    aws_stack: str | None,
) -> None:
    """Create the pools, automations, bucket and deployments, and copy the data and the models' records to the team.

    `gpus` is how many stages may train at once, and `notify` names a Prefect block as TYPE/NAME. With `aws_stack`,
    the bucket is that stack's, and the GPU pool runs on its ECS cluster.
    """
    # An earlier set-up may have been interrupted between writing the remote and committing it.
    origin = require_pushed(project, except_files=[_DVC_CONFIG])
    tracking_server(project, params.tracking)  # This refuses a store that is no server.
    if aws_stack:
        outputs = stack_outputs(aws_stack)
        bucket_name = outputs["Bucket"]
        gpu_pool = WorkPoolCreate(name=GPU_POOL, type="ecs", base_job_template=ecs_job_template(outputs))
    else:
        gpu_pool = _process_pool(GPU_POOL)
    gpu_pool.concurrency_limit = gpus
    with translate_prefect_errors():
        asyncio.run(_set_up_prefect([_process_pool(CPU_POOL), gpu_pool], notify))
    logger.info(f"Prefect has the pools {CPU_POOL} and {GPU_POOL}, and their automations.")

    _push_data(project, _choose_bucket(project, bucket_name))
    _commit_dvc_config(project, origin)
    if project.database.exists() or project.releases.is_dir():
        _copy_records_to_server(project, params)
    _deploy(project)
    logger.info(
        f"The deployments of prefect.yaml run {origin.branch}, and record their results on {origin.results_branch}."
    )


def _process_pool(name: str) -> WorkPoolCreate:
    """Return a pool whose workers run flows as plain processes."""
    return WorkPoolCreate(name=name, type="process", base_job_template=ProcessWorker.get_default_base_job_template())


async def _set_up_prefect(pools: list[WorkPoolCreate], notify: str | None) -> None:
    async with get_client() as client:
        block = await _find_notification_block(client, notify) if notify else None
        await _apply_pools(client, pools)
        await _apply_pipeline_queue(client)
        await _apply_automations(client, block)


async def _find_notification_block(client: Any, slug: str) -> UUID:
    """Return the id of the block that `slug` names as TYPE/NAME."""
    block_type, _, name = slug.partition("/")
    try:
        block = await client.read_block_document_by_name(name or block_type, block_type, include_secrets=False)
    except ObjectNotFound:
        raise UsageError(f"Prefect has no block {slug}. `prefect block ls` lists them, as TYPE/NAME.") from None
    if "notify" not in block.block_schema.capabilities:
        raise UsageError(f"The block {slug} cannot notify. Make one such as slack-webhook or custom-webhook.")
    return block.id


async def _apply_pools(client: Any, pools: list[WorkPoolCreate]) -> None:
    existing_types = {pool.name: pool.type for pool in await client.read_work_pools()}
    for pool in pools:
        existing_type = existing_types.get(pool.name)
        if existing_type not in (None, pool.type):
            raise ThreatscopeError(
                f"The pool {pool.name} is of type {existing_type}, not {pool.type}. "
                f"Give --aws-stack for ECS; or, to change it, run `prefect work-pool delete {pool.name}`."
            )
        await client.create_work_pool(pool, overwrite=True)


async def _apply_pipeline_queue(client: Any) -> None:
    try:
        queue = await client.read_work_queue_by_name(PIPELINE_QUEUE, CPU_POOL)
    except ObjectNotFound:
        await client.create_work_queue(PIPELINE_QUEUE, concurrency_limit=1, work_pool_name=CPU_POOL)
    else:
        await client.update_work_queue(queue.id, concurrency_limit=1)


async def _apply_automations(client: Any, notification_block: UUID | None) -> None:
    for wanted in team_automations(notification_block):
        # An update sends only the fields that were set, and the server wants them all. This sets them all.
        automation = wanted.model_validate(wanted.model_dump(exclude={"owner_resource"}))
        existing = await client.read_automations_by_name(automation.name)
        if existing:
            await client.update_automation(existing[0].id, automation)
        else:
            await client.create_automation(automation)


def _choose_bucket(project: ProjectPaths, name: str | None) -> Bucket:
    """Return the bucket of that name, or else the project's present one, or else the default."""
    if name:
        return Bucket(name, S3_ATTEMPTS)
    return Bucket.from_project(project, S3_ATTEMPTS) or Bucket(DEFAULT_BUCKET, S3_ATTEMPTS)


def _push_data(project: ProjectPaths, bucket: Bucket) -> None:
    """Make the bucket DVC's default remote, and mark it as the team's once it has all of the project's data."""
    bucket.create()
    dvc(project, "remote", "add", "--quiet", "--force", "--default", REMOTE, bucket.remote_url)
    dvc(project, "push", "--quiet")
    if missing := bucket.count_missing_files(project):
        raise ThreatscopeError(
            f"{missing:,} of the project's files are neither here nor in {bucket.remote_url}. "
            "Copy them from the earlier remote, or set up from the folder that has them."
        )
    bucket.write_marker()
    logger.info(f"The data is in {bucket.remote_url}.")


def _commit_dvc_config(project: ProjectPaths, origin: Origin) -> None:
    """Commit and push the remote's address, because workers read it from their clones."""
    if not uncommitted_files(project.root, _DVC_CONFIG):
        return
    commit_as_user(project.root, "Use the team's DVC remote", _DVC_CONFIG)
    if not origin.is_folder(project.root):
        git(project.root, "push", "--quiet", "origin", origin.branch)
    logger.info(f"{_DVC_CONFIG} is committed to {origin.branch}.")


def _copy_records_to_server(project: ProjectPaths, params: Params) -> None:
    """Copy each model's record and champions from the project's own MLflow store to the team's server."""
    from threatscope.release.audit_log.record import Record
    from threatscope.release.audit_log.transfer import transfer_record

    for name in params.models:
        local_record = Record(project, params.tracking, name, sqlite_uri(project.database))
        team_record = Record(project, params.tracking, name)
        if champion := transfer_record(local_record, team_record):
            logger.info(f"The server has the record of {name} and its champions. {champion} stays in service.")


def _deploy(project: ProjectPaths) -> None:
    """Create or update the deployments of prefect.yaml."""
    command = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
    done = subprocess.run(
        command, cwd=project.root, env=stage_environment(), capture_output=True, text=True, check=False
    )
    if done.returncode:
        output = done.stdout + done.stderr
        raise ThreatscopeError(f"`prefect deploy --all` failed:\n{output[-CHARACTERS_IN_ERROR:]}")
