"""package: the trained weights, with thresholds chosen on validation data."""

from threatscope.api import Detector
from threatscope.config.service import Package
from threatscope.data.dataset import Dataset
from threatscope.data.shards import Shards
from threatscope.evaluation.outcomes import Outcomes
from threatscope.evaluation.precision import match
from threatscope.evaluation.thresholds import choose
from threatscope.files import write_json
from threatscope.inference.bundle import WEIGHTS, Bundle
from threatscope.inference.scoring import predictions_on
from threatscope.progress import say
from threatscope.project.layout import ModelFolders, Project


def run(project: Project, folders: ModelFolders, dataset: str, settings: Package) -> None:
    detector = Detector.load(folders.run)
    validation = Dataset.load(project.derived(dataset, "split")).part("val")
    predictions = predictions_on(detector, validation, Shards(project.derived(dataset, "original")))
    alarm, review = choose(Outcomes(validation, predictions), settings)
    Bundle.create(
        folders.bundle,
        (folders.run / WEIGHTS).read_bytes(),
        **dict(detector.manifest) | {"alarm": alarm, "review": review},
    )
    scored = {"val_map50": match(validation, predictions).mean_ap()[0], "validation_sha256": validation.digest()}
    write_json(folders.bundle / "validation.json", scored)
    for note in alarm.notes:
        say(f"{folders.name}: {note}")
