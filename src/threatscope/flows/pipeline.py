"""The project as a flow works on it: opening it, running its stages, and finding the versions to judge."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from threatscope.api.project import Project
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import BRIEF_RETRIES
from threatscope.orchestration.cases import Case, find_open_cases
from threatscope.orchestration.mlflow_retries import PATIENT_RETRIES, mlflow_retries
from threatscope.orchestration.stage_runner import StageRunner
from threatscope.orchestration.working_copy import open_working_copy


class Pipeline:
    """A project's DVC pipeline, in the folder where the flow works. Get one from `working_copy`."""

    def __init__(self, runner: StageRunner) -> None:
        self._runner = runner

    @property
    def project(self) -> Project:
        """The project in that folder, for calls such as `promote` and `history`. They run in the flow's process."""
        return Project(self._runner.project)

    def reproduce(self, targets: Sequence[str] = ()) -> list[str]:
        """Run the stale stages, each as a Prefect task, and return their names, such as `train@gema`.

        `targets` limits the run to those stages and what they need. For a team, training goes to the GPU workers and
        the new data is pushed to the bucket. A stage that fails raises ThreatscopeError.
        """
        # Stages wait for MLflow in their own processes. Nothing that this process asks it is worth delaying them for.
        with mlflow_retries(BRIEF_RETRIES):
            return self._runner.reproduce(targets)


@contextmanager
def working_copy(recording: bool = True) -> Iterator[Pipeline]:
    """Open the project for a `with` block inside a flow. No other flow can change it meanwhile.

    Run by hand, a flow works in the current project, and commits nothing. Under a deployment, it works in the
    worker's clone, with the latest commits and data. The block's changes are then pushed to the results branch,
    unless the block raises or `recording` is false.

    During the block, threatscope's log goes to the flow run, and calls such as `promote` wait up to four minutes for
    an MLflow server that is down. However the block ends, the stages' processes end too.
    """
    with open_working_copy(recording) as runner, mlflow_retries(PATIENT_RETRIES):
        yield Pipeline(runner)


def open_cases(project: Project, may_promote: Sequence[str] = (), ask: bool = False) -> Iterator[Case]:
    """Yield the versions that wait for the gate: each model's request from MLflow's UI, and then its challenger.

    `may_promote` names the models that a pass puts into service, and `ask` says whether someone will be asked about
    the others. A settled case comes up again if these change, or the champion, the test results or the criteria.
    Judge each case before taking the next, because a promotion changes the champion.
    """
    return find_open_cases(ProjectPaths(project.root), may_promote, ask)
