"""The `trial` stage is one run of a study. It trains, packages and evaluates in one process, and registers nothing."""

from threatscope.config.evaluation import Evaluate
from threatscope.config.package import Package
from threatscope.config.params import ModelSettings, Params
from threatscope.config.parts import locate_parts
from threatscope.config.paths import ModelFolders, ProjectPaths
from threatscope.config.training import Train
from threatscope.core.files import read_json, write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation.scoring import measure_latency
from threatscope.evaluation.throughput import Throughput
from threatscope.models.build import build_model
from threatscope.models.cost import count_gflops, count_parameters
from threatscope.pipeline.stages import evaluate, package, train
from threatscope.pipeline.teaching_inputs import watch_inputs
from threatscope.pipeline.user_parts import write_parts_fingerprint
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.detector import Detector

SETTINGS = (Train, Package, Evaluate)


def run(project: ProjectPaths, params: Params, target: str) -> None:
    """Train, package and evaluate one run of a study, and measure its cost. `target` is STUDY/RUN."""
    path = project.trial_settings(target)
    folders = project.trial(target)
    settings = ModelSettings.parse(read_json(path), path)
    locate_parts(settings, project.root)
    write_parts_fingerprint(project.trial_parts_fingerprint(target), settings)
    watch_inputs(project, params, target, settings.train)
    dataset = settings.train.dataset
    train.train_model(project, folders, settings.train, params.tracking, {"study": target.partition("/")[0]})
    # A study compares networks, so all rows run in one way. INT8 might pass for one row and not for the next.
    runtime = "torch" if settings.package.runtime == "auto" else settings.package.runtime
    package.package_model(project, folders, settings.train, settings.package.model_copy(update={"runtime": runtime}))
    throughput = evaluate.write_evaluation(project, folders, dataset, settings.evaluate)
    _write_cost(project, folders, settings.train, throughput)


def _write_cost(project: ProjectPaths, folders: ModelFolders, training: Train, throughput: Throughput) -> None:
    """Write the network's size, its latency on validation data, and the `throughput` that its report states.

    The size is counted before the layers are fused, as papers give it.
    """
    bundle = Bundle.load(folders.bundle)
    dataset = training.dataset
    unfused = build_model(training.architecture, len(bundle.manifest.classes))
    validation = Dataset.load(project.derived(dataset, "split")).in_split("val")
    cost = {
        "parameters": count_parameters(unfused),
        "gflops": count_gflops(unfused, bundle.manifest.preprocessing.image_size),
        "latency_ms": measure_latency(Detector(bundle), validation, Shards(project.derived(dataset, "original"))),
        "throughput": {**throughput, "dataset": dataset},
    }
    write_json(folders.report / "cost.json", cost)
