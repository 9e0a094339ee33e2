"""One team serves all these tests, and trains twice: in the fixtures `first_run` and `retraining`.

Those two record what they saw, because later tests change the servers. A test that reads MLflow first goes back to
the fixture's snapshot. A test that runs a flow does so on a branch of its own.
"""

import json
import re
from types import SimpleNamespace

import pytest

from threatscope.datasets.sample.folders import write_sample

from teams import WORKER_POOLS, Team


@pytest.fixture(scope="session")
def team():
    """A team that is set up, with one CPU worker and two GPU workers."""
    with Team() as team:
        team.set_up()
        team.start_workers(*WORKER_POOLS)
        yield team
        assert team.leaked_secrets() == [], "whichever tests have run"


@pytest.fixture(scope="session")
def first_run(team):
    """The first run of `train/team` on `main`, which takes the raw data to gema/1 and other/1."""
    output = team.shell("prefect", "deployment", "run", "train/team").stdout
    run = re.search(r"UUID: (\S+)", output)[1]
    team.prefect.finish(run)
    cached_file_sizes = {
        worker: [path.stat().st_size for path in (team.base / worker / "cache").rglob("*") if path.is_file()]
        for worker in ("gpu-1", "gpu-2")
    }
    return SimpleNamespace(
        id=run,
        stage_runs=team.prefect.runs("stage"),
        job_keys=team.keys("jobs/"),
        cached_file_sizes=cached_file_sizes,
        snapshot=team.take_snapshot("main"),
    )


@pytest.fixture(scope="session")
def delivery(tmp_path_factory):
    """A folder of 70 labelled images, which `add` does not take for the sample."""
    folder = tmp_path_factory.mktemp("inbox") / "delivery"
    write_sample("xray", folder, 70)
    (folder / "SYNTHETIC.md").unlink()
    return folder


@pytest.fixture(scope="session")
def retraining(team, first_run, delivery):
    """A run of `retrain` that takes in `delivery`, trains gema/2, pauses, and is approved. gema/2 is the champion."""
    with team.branch_from(first_run.snapshot) as branch:
        # With the sample's recipe, `add` would also drop its small image size, and the run would take minutes longer.
        branch.change_training(recipe="tuned")
        branch.push()
        inboxes = [{"dataset": "xray", "source": team.upload(delivery, f"{branch.name}/inbox")}]
        run = branch.submit("retrain", inboxes=inboxes, ask=True)
        team.prefect.finish(run, "PAUSED")
        model_while_paused = team.mlflow.get("registered-models/get", name="gema")
        notice_while_paused = team.wait_for_notice("gema/2: ")
        team.prefect.post(f"/flow_runs/{run}/resume", run_input={"promote": True, "approved_by": "the shift lead"})
        team.prefect.finish(run)
        team.wait_for_notice("gema/2: pass, promoted")  # Or it would arrive during another test.
    return SimpleNamespace(
        id=run,
        branch=branch,
        model_while_paused=model_while_paused,
        notice_while_paused=notice_while_paused,
        snapshot=team.take_snapshot(branch.name),
    )


@pytest.fixture
def branch(team, first_run):
    """A branch of this test's own, with gema/1 and other/1 trained and not yet judged."""
    with team.branch_from(first_run.snapshot) as branch:
        yield branch


@pytest.fixture
def branch_with_champion(team, retraining):
    """A branch of this test's own, on which gema/2 is the champion."""
    with team.branch_from(retraining.snapshot) as branch:
        yield branch


@pytest.fixture
def team_cli(team, cli, monkeypatch):
    """Runs a command that must not fail for any reason but a verdict, in this process and with the team's variables.

    With `--json`, it returns the result.
    """
    for name, value in team.servers.environment.items():
        monkeypatch.setenv(name, value)

    def run(folder, *arguments):
        monkeypatch.chdir(folder)
        done = cli(*arguments)
        if "--json" not in arguments:
            assert done.status == 0, done.err
            return None
        assert done.out, done.err
        return json.loads(done.out)

    return run
