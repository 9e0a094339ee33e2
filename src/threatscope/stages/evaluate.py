"""evaluate: the bundle on the test split, through the `Detector` that users call."""

from threatscope.api import Detector
from threatscope.config.service import Evaluate, Gate
from threatscope.data.dataset import Dataset
from threatscope.data.shards import Shards
from threatscope.evaluation import curves
from threatscope.evaluation.gate import floors
from threatscope.evaluation.metrics import measure
from threatscope.evaluation.model_report import model_report
from threatscope.files import read_json, write_json, write_whole
from threatscope.inference.scoring import evidence_on
from threatscope.progress import say
from threatscope.project.layout import ModelFolders, Project


def run(project: Project, folders: ModelFolders, dataset: str, settings: Evaluate, gate: Gate) -> None:
    detector, original = Detector.load(folders.bundle), Shards(project.derived(dataset, "original"))
    test, points = Dataset.load(project.derived(dataset, "split")).part("test"), detector.bundle.points
    evidence = evidence_on(detector, test, original)
    figures = measure(evidence, points, settings)
    write_json(folders.report / "metrics.json", figures)
    write_json(folders.report / "pr.json", curves.precision_recall(evidence))
    write_json(folders.report / "roc.json", curves.roc(evidence))
    write_json(folders.report / "training.json", read_json(folders.run / "history.json"))

    steps = detector.manifest.preprocessing
    facts = {
        "Bundle": detector.bundle.sha256,
        "Test set": f"{dataset}, {test.digest()}",
        "Network": ", ".join(
            f"{key} {value}" for key, value in detector.manifest.network.model_dump().items() if value
        ),
        "Variant": str(detector.manifest.variant),
        "Input": f"{steps.image_size} px" + (f", after a Wiener filter of {steps.wiener} px" if steps.wiener else ""),
    }
    checks = floors(evidence, points["alarm"], gate)
    for name, pixels_of in (("report.html", original.pixels), ("report-without-pixels.html", None)):
        page = model_report(folders.name, evidence, figures, checks, facts, pixels_of, settings.blur)
        write_whole(folders.report / name, page.encode())
    pfa = "not measurable" if figures["pfa"] is None else f"{figures['pfa']:.1%}"
    kind = "synthetic test images" if figures["synthetic"] else "test images"
    say(
        f"{folders.name}: mAP50 {figures['map50']:.3f}, Pd {figures['pd']:.1%}, Pfa {pfa}, on "
        f"{figures['images']:,} {kind}"
    )
