"""The `validate` stage stops the pipeline if the data has errors."""

from threatscope.config.datasets import Validate
from threatscope.config.params import Params
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.validation.checks import validate
from threatscope.pipeline.stages.saving import save_if_valid

SETTINGS = (Validate,)


def run(project: ProjectPaths, params: Params, name: str) -> None:
    """Check the dataset `name`, and save it with the findings if none of them is an error."""
    settings = params.dataset(name).validation
    dataset, verdicts = validate(Dataset.load(project.derived(name, "ingest")), settings)
    save_if_valid(name, dataset, verdicts, project.derived(name, "validate"))
    # Always the same, so that `denoise` waits for validation without rerunning for a changed label.
    project.derived(name, "valid").write_text("The dataset passed validation.\n")
