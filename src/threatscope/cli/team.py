"""Commands for a team: its servers, its set-up and its workers."""

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from threatscope.cli.common import Json, open_project, print_json, print_table

app = typer.Typer(help="Start a team's servers and workers, set them up and check them.", no_args_is_help=True)


@app.command()
def up(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder for the servers' data and generated passwords.")
    ],
    port: Annotated[
        int, typer.Option(min=1024, max=55000, help="Prefect's port. The other servers take the next six.")
    ] = 4200,
) -> None:
    """Run PostgreSQL, an S3 store, MLflow and Prefect on loopback, without Docker, until Ctrl-C."""
    from threatscope.orchestration.servers import Servers

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `kill` stops the servers in order too.
    with suppress(KeyboardInterrupt), Servers(folder, port) as servers:
        print_table(["Server", "Address"], servers.urls.items())
        print(f"\nTo use them: source {servers.folder / 'team.env'}", flush=True)
        while True:
            servers.require_running()
            time.sleep(1)


@app.command()
def setup(
    bucket: Annotated[
        str | None, typer.Option(help="The bucket's name. By default the current one, or threatscope.")
    ] = None,
    gpus: Annotated[int, typer.Option(min=1, help="How many stages may train at once.")] = 4,
    notify: Annotated[
        str | None, typer.Option(metavar="TYPE/NAME", help="A Prefect notification block, such as slack-webhook/NAME.")
    ] = None,
    aws_stack: Annotated[
        str | None, typer.Option(help="Use the bucket and ECS cluster of this stack of infra/aws.yaml.")
    ] = None,
) -> None:
    """Make the bucket, the DVC remote, the work pools, their limits, the automations and the deployments."""
    project, params = open_project()

    from threatscope.orchestration.setup import set_up_team

    bucket_name = bucket.removeprefix("s3://").strip("/") if bucket else None
    set_up_team(project, params, bucket_name=bucket_name, gpus=gpus, notify=notify, aws_stack=aws_stack)
    print("Next: `threatscope team worker cpu`, `threatscope team worker gpu`, `prefect deployment run train/team`.")


@app.command()
def worker(
    pool: Literal["cpu", "gpu"],
    folder: Annotated[
        Path | None, typer.Option(help="The folder for the worker's cache. Each worker needs its own.")
    ] = None,
) -> None:
    """Run a Prefect worker for a work pool, until Ctrl-C."""
    from threatscope.orchestration.launch import become_worker

    become_worker(pool, folder)


@app.command()
def check(as_json: Json = False) -> None:
    """Check git, the remote, MLflow, Prefect, the workers and their GPUs, and say what to mend."""
    project, params = open_project()

    from threatscope.orchestration.check import check_team

    findings = list(check_team(project, params))
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        print_table(["Part", "Result", ""], findings)
    if any(finding.result == "error" for finding in findings):
        raise typer.Exit(1)
