"""validate: stops the pipeline on errors in the data."""

from threatscope.config.datasets import Validate
from threatscope.config.paths import ProjectPaths
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.validation.checks import validate
from threatscope.pipeline.stages.checked import save_if_sound


def run(project: ProjectPaths, name: str, settings: Validate) -> None:
    dataset, verdicts = validate(Dataset.load(project.derived(name, "ingest")), settings)
    save_if_sound(name, dataset, verdicts, project.derived(name, "validate"))
    # Always the same, so that `denoise` waits for validation without rerunning for a changed label.
    project.derived(name, "valid").write_text("The dataset passed validation.\n")
