"""evaluate: the bundle on the test split, through the `Detector` that users call."""

from threatscope.api import Detector
from threatscope.config.service import Evaluate
from threatscope.data.dataset import Dataset
from threatscope.data.shards import Shards
from threatscope.evaluation import curves
from threatscope.evaluation.metrics import measure
from threatscope.files import read_json, write_json, write_whole
from threatscope.inference.scoring import evidence_on
from threatscope.progress import say
from threatscope.project.layout import ModelFolders, Project
from threatscope.release.report import bundle_report


def run(project: Project, folders: ModelFolders, dataset: str, settings: Evaluate) -> None:
    detector, original = Detector.load(folders.bundle), Shards(project.derived(dataset, "original"))
    test, points = Dataset.load(project.derived(dataset, "split")).part("test"), detector.bundle.points
    evidence = evidence_on(detector, test, original)
    figures = measure(evidence, points, settings)
    write_json(folders.report / "metrics.json", figures)
    write_json(folders.report / "pr.json", curves.precision_recall(evidence))
    write_json(folders.report / "roc.json", curves.roc(evidence))
    write_json(folders.report / "training.json", read_json(folders.run / "history.json"))

    for name, pixels_of in (("report.html", original.pixels), ("report-without-pixels.html", None)):
        page = bundle_report(
            folders.name, detector.bundle, dataset, evidence, figures, pixels_of=pixels_of, blur=settings.blur
        )
        write_whole(folders.report / name, page.encode())
    pfa = "not measurable" if figures["pfa"] is None else f"{figures['pfa']:.1%}"
    kind = "synthetic test images" if figures["synthetic"] else "test images"
    say(
        f"{folders.name}: mAP50 {figures['map50']:.3f}, Pd {figures['pd']:.1%}, Pfa {pfa}, on "
        f"{figures['images']:,} {kind}"
    )
