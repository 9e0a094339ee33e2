"""validate: stops the pipeline on errors in the data."""

from threatscope.config.datasets import Validate
from threatscope.data.checks import validate
from threatscope.data.dataset import Dataset
from threatscope.project.layout import Project
from threatscope.stages.checked import save_if_sound


def run(project: Project, name: str, settings: Validate) -> None:
    dataset, verdicts = validate(Dataset.load(project.derived(name, "ingest")), settings)
    save_if_sound(name, dataset, verdicts, project.derived(name, "validate"))
    # Always the same, so that `denoise` waits for validation without rerunning for a changed label.
    project.derived(name, "valid").write_text("The dataset passed validation.\n")
