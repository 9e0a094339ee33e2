"""Sets a project up for a team. Running it again changes nothing that is right already."""

import asyncio
import logging
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.workers.process import ProcessWorker

from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import sqlite_uri, tracking_server
from threatscope.core.errors import ThreatscopeError, UsageError
from threatscope.orchestration.bucket import MARKER, REMOTE, Bucket
from threatscope.orchestration.events import automations
from threatscope.orchestration.git import commit_as_user, git, refuse_unshared
from threatscope.pipeline.dvc import dvc, stage_environment

logger = logging.getLogger(__name__)

CPU_POOL, GPU_POOL = "cpu", "gpu"
QUEUE = "pipeline"  # Its flows change the project, so they take turns.


def set_up(
    project: ProjectPaths, params: Params, name: str | None, gpus: int, notify: str | None, stack: str | None
) -> None:
    origin = refuse_unshared(project, ".dvc/config")
    tracking_server(project, params.tracking)
    gpu_pool = WorkPoolCreate(
        name=GPU_POOL, type="process", base_job_template=ProcessWorker.get_default_base_job_template()
    )
    if stack:
        from threatscope.orchestration.aws import ecs_template, outputs_of

        outputs = outputs_of(stack)
        name, gpu_pool = (
            outputs["Bucket"],
            WorkPoolCreate(name=GPU_POOL, type="ecs", base_job_template=ecs_template(outputs)),
        )
    with prefect_speaking():
        asyncio.run(_set_up_prefect(gpu_pool.model_copy(update={"concurrency_limit": gpus}), notify))
    logger.info(f"Prefect has the pools {CPU_POOL} and {GPU_POOL}, and their automations.")

    bucket = Bucket(name, 3) if name else Bucket.of(project, 3) or Bucket("threatscope", 3)
    bucket.create()
    dvc(project, "remote", "add", "--quiet", "--force", "--default", REMOTE, bucket.remote_url)
    dvc(project, "push", "--quiet")
    if lacking := bucket.lacks(project):
        raise ThreatscopeError(
            f"{lacking:,} of the project's files are neither here nor in {bucket.remote_url}. "
            "Copy them from the earlier remote, or set up from the folder that has them."
        )
    bucket.write(MARKER, b"This bucket belongs to a threatscope team. Flows refuse a bucket without this file.\n")
    logger.info(f"The data is in {bucket.remote_url}.")
    if git(project.root, "status", "--porcelain", ".dvc/config"):
        commit_as_user(project.root, "Use the team's DVC remote", ".dvc/config")
        if origin.url != str(project.root.resolve()):
            git(project.root, "push", "--quiet", "origin", origin.branch)
        logger.info(f".dvc/config is committed to {origin.branch}.")

    if project.database.exists() or project.releases.is_dir():
        _move_records(project, params)

    command = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
    done = subprocess.run(
        command, cwd=project.root, env=stage_environment(), capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise ThreatscopeError(f"`prefect deploy --all` failed:\n{(done.stdout + done.stderr)[-1500:]}")
    logger.info(f"The deployments of prefect.yaml run {origin.branch}, and record their results on {origin.results}.")


def _move_records(project: ProjectPaths, params: Params) -> None:
    from threatscope.release.audit_log.record import Record
    from threatscope.release.audit_log.transfer import transfer_record

    for name in params.models:
        own = Record(project, params.tracking, name, sqlite_uri(project.database))
        if champion := transfer_record(own, Record(project, params.tracking, name)):
            logger.info(f"The server has the record of {name} and its champions. {champion} stays in service.")


@contextmanager
def prefect_speaking() -> Iterator[None]:
    """Turns the errors of Prefect's client into ours."""
    if not (url := get_current_settings().api.url):
        raise UsageError("PREFECT_API_URL is not set. Set it to the team's server, or start one with `team up`.")
    try:
        yield
    except httpx.HTTPError as error:
        refused = isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 401
        advice = "Check PREFECT_API_AUTH_STRING." if refused else "Check PREFECT_API_URL, and that the server is up."
        raise ThreatscopeError(f"Prefect at {url}: {str(error).splitlines()[0]}\n{advice}") from None


async def _set_up_prefect(gpu_pool: WorkPoolCreate, notify: str | None) -> None:
    async with get_client() as client:
        block = await _notification_block(client, notify) if notify else None
        cpu_pool = WorkPoolCreate(
            name=CPU_POOL, type="process", base_job_template=ProcessWorker.get_default_base_job_template()
        )
        kinds = {pool.name: pool.type for pool in await client.read_work_pools()}
        for pool in (cpu_pool, gpu_pool):
            if kinds.get(pool.name, pool.type) != pool.type:
                raise ThreatscopeError(
                    f"The pool {pool.name} is of type {kinds[pool.name]}, not {pool.type}. "
                    f"Give --aws-stack for ECS; or, to change it, run `prefect work-pool delete {pool.name}`."
                )
            await client.create_work_pool(pool, overwrite=True)
        try:
            await client.update_work_queue(
                (await client.read_work_queue_by_name(QUEUE, CPU_POOL)).id, concurrency_limit=1
            )
        except ObjectNotFound:
            await client.create_work_queue(QUEUE, concurrency_limit=1, work_pool_name=CPU_POOL)
        for automation in automations(block):
            # An update sends only the fields that were set, and the server wants them all.
            automation = automation.model_validate(automation.model_dump(exclude={"owner_resource"}))
            found = await client.read_automations_by_name(automation.name)
            await (client.update_automation(found[0].id, automation) if found else client.create_automation(automation))


async def _notification_block(client: Any, slug: str) -> Any:
    kind, _, name = slug.partition("/")
    try:
        block = await client.read_block_document_by_name(name or kind, kind, include_secrets=False)
    except ObjectNotFound:
        raise UsageError(f"Prefect has no block {slug}. `prefect block ls` lists them, as TYPE/NAME.") from None
    if "notify" not in block.block_schema.capabilities:
        raise UsageError(f"The block {slug} cannot notify. Make one such as slack-webhook or custom-webhook.")
    return block.id
