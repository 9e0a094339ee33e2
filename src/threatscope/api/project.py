"""`Project`: the whole job from Python, from a folder of images to a model in service."""

import os
from collections.abc import Collection, Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from threatscope.api.options import ReadOptions, Source, ingest_settings
from threatscope.config.params import Params, load_params
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import UsageError, format_list
from threatscope.pipeline.project.opening import prepare_for_work
from threatscope.runtime.record.reasons import reason_for_the_record

if TYPE_CHECKING:
    from threatscope.api.deliveries import Delivery
    from threatscope.api.evaluation import Evaluation, Model, ModelComparison
    from threatscope.api.releases import History, PromotionResult
    from threatscope.api.shipments import Shipment
    from threatscope.api.status import Status
    from threatscope.api.upgrades import Upgrade
    from threatscope.datasets.dataset import Dataset
    from threatscope.datasets.storage import Shards
    from threatscope.release.audit_log.record import Record
    from threatscope.runtime.detector import Detector
    from threatscope.runtime.inputs import ChannelOrder
    from threatscope.runtime.record.entries import Entry

SAMPLE_IMAGES = 800


class Project:
    """A folder with data, settings and a DVC pipeline. Get one from `Project.open` or `Project.create`.

    Each method does what the command of the same name does, whatever the current folder is. Each reads params.yaml
    afresh. Refused work raises ThreatscopeError, and a wrong call raises its subclass UsageError.
    """

    def __init__(self, paths: ProjectPaths) -> None:
        self._paths = paths

    def __repr__(self) -> str:
        return f"Project.open({str(self.root)!r})"

    @classmethod
    def open(cls, folder: Source = ".") -> Self:
        """Open the project that `folder` is, or lies in."""
        return cls(ProjectPaths.at(folder))

    @classmethod
    def create(cls, folder: Source, *, only: Collection[str] = (), images: int = SAMPLE_IMAGES) -> Self:
        """Make a project in `folder`: git, DVC, the pipeline, its settings and a generated sample.

        `only` picks some of the sample's datasets (xray, body, photos) with their models. Each gets `images` images.
        """
        from threatscope.pipeline.project.create import create

        return cls(create(Path(folder), images, [only] if isinstance(only, str) else only))

    @property
    def root(self) -> Path:
        """The project's folder."""
        return self._paths.root

    @property
    def params(self) -> Params:
        """The settings in params.yaml, with every default filled in. To change them, use `configure`."""
        return prepare_for_work(self._paths)

    def configure(self, changes: Mapping[str, Any]) -> None:
        """Set values in params.yaml by their dotted keys, as in `{"models.gema.train.minutes": 30}`.

        The file keeps its comments. If any value is not allowed, UsageError names it and nothing is changed.
        """
        from threatscope.pipeline.project.configuring import set_params

        set_params(self._paths, changes)

    def add(
        self, dataset: str, source: Source, *, best_start: bool = True, **options: Unpack[ReadOptions]
    ) -> "Delivery":
        """Copy labelled images into the project, track them with DVC, and write their entry in params.yaml.

        `source` is a folder, a zip or an s3:// prefix. It replaces the sample called `dataset`, or extends your data.
        A dataset's first delivery also gets a model with the best start for its kind of image, which may name
        pretrained weights to download. With `best_start=False`, no model is added.
        """
        from threatscope.api.deliveries import Delivery
        from threatscope.pipeline.project.adding import add

        settings = ingest_settings(options)
        prepare_for_work(self._paths)
        added = add(self._paths, dataset, os.fspath(source), settings, best_start)
        return Delivery.from_added(dataset, added, settings.get("labels"), load_params(self._paths.params))

    def reproduce(self, *stages: str) -> None:
        """Run `dvc repro`: every stale stage, or only those that `stages` need, such as `evaluate@gema`.

        The stages run in child processes, which write their progress to standard error.
        """
        from threatscope.pipeline.dvc import dvc

        prepare_for_work(self._paths)
        dvc(self._paths, "repro", "--", *stages)

    def status(self) -> "Status":
        """Return the datasets, the stale stages, and each model's versions, challenger and champion."""
        from threatscope.api.status import Status

        return Status.read(self._paths, self.params)

    def detector(self, model: Source, *, channel_order: "ChannelOrder" = "rgb") -> "Detector":
        """Load a model to scan with: NAME (its champion), NAME@ALIAS, NAME/VERSION or a bundle's folder.

        The detector takes arrays and tensors as RGB. For those of OpenCV, give `channel_order="bgr"`.
        """
        from threatscope.runtime.detector import Detector

        return Detector.load(model, project=self.root, channel_order=channel_order)

    def evaluate(
        self,
        model: "Model",
        *,
        dataset: str | None = None,
        prevalence: float | None = None,
        resamples: int | None = None,
    ) -> "Evaluation":
        """Score a model on the test split of one of the project's datasets: by default, the one with its classes.

        A model that is not promoted yet is `NAME@challenger` or `NAME/VERSION`.
        Its `evaluate` settings in params.yaml apply, with your own metrics, unless an argument replaces one.
        For other data, use `threatscope.evaluate`.
        """
        from threatscope.api.evaluation import evaluate_on_test_split, evaluation_settings

        arguments = {"prevalence": prevalence, "resamples": resamples}
        changes = {name: value for name, value in arguments.items() if value is not None}
        settings = evaluation_settings(**changes)
        params = self.params
        detector = self._as_detector(model)
        if entry := params.models.get(detector.version.partition("/")[0]):
            settings = entry.evaluate.model_copy(update=changes)
        dataset = choose_dataset(params, dataset, detector.manifest.classes)
        unit = params.datasets[dataset].ingest.unit
        return evaluate_on_test_split(detector, *self._load_split(dataset), settings, unit)

    def compare(
        self, first: "Model", second: "Model", *, dataset: str | None = None, resamples: int = 1000
    ) -> "ModelComparison":
        """Compare two models' accuracy and speed on one test set, and list the threats that only one catches."""
        from threatscope.api.evaluation import ModelComparison, evaluation_settings, name_of_model
        from threatscope.evaluation.comparison import Comparison
        from threatscope.evaluation.scoring import evaluate_model
        from threatscope.evaluation.throughput import measure_throughput

        settings = evaluation_settings(resamples=resamples)
        params = self.params
        detectors = [self._as_detector(first), self._as_detector(second)]
        classes = [name for detector in detectors for name in detector.manifest.classes]
        dataset = choose_dataset(params, dataset, classes)
        split, shards = self._load_split(dataset)
        test = split.in_split("test")
        first_result, second_result = (evaluate_model(detector, test, shards) for detector in detectors)
        first_speed, second_speed = measure_throughput(detectors, test, shards)
        figures = Comparison.from_results(first_result, second_result, settings.resamples).as_json()
        names = {"first": name_of_model(first), "second": name_of_model(second), "dataset": dataset}
        return ModelComparison(figures | names | {"throughput": {"first": first_speed, "second": second_speed}})

    def promote(
        self, model: str, *, reason: str | None = None, override: bool = False, dry_run: bool = False
    ) -> "PromotionResult":
        """Run the gate on a version, enter the verdict in the record, and make it the champion if it passes.

        `model` is NAME/VERSION, NAME@ALIAS, or NAME: the version that was asked for in MLflow, or else the challenger.
        A verdict other than a pass does not raise, so look at the result's `promoted`. With `override`, the version is
        promoted even without a pass, which needs a `reason`. A `dry_run` judges, and enters nothing.
        """
        reason = reason_for_the_record(reason)
        if override and not (reason or "").strip():
            raise UsageError("An override needs a reason. Give it with --reason.")

        from threatscope.api.releases import PromotionResult
        from threatscope.pipeline.promotion.promote import promote
        from threatscope.pipeline.stages.register import register_in_new_store
        from threatscope.release.audit_log.record import Record
        from threatscope.release.registry.names import Reference

        params = self.params
        reference = Reference.parse(model)
        settings = params.model(reference.name)
        record = Record(self._paths, params.tracking, reference.name)
        register_in_new_store(record, params)
        return PromotionResult(promote(record, reference, settings, reason, override, dry_run))

    def rollback(self, model: str, *, reason: str | None = None) -> "Entry":
        """Put the last champion before this one that met the gate back into service. Return the record's new entry."""
        from threatscope.pipeline.promotion.promote import rollback

        return rollback(self._record(model), reason_for_the_record(reason))

    def history(self, model: str, *, at: str | date | None = None, reason: str | None = None) -> "History":
        """Return a model's record: who promoted what, when and why.

        `at` is a date or a time, in UTC unless it says otherwise. It limits the record to what was in service then.
        `reason` limits it to the entries whose reason has these words.
        """
        from threatscope.api.releases import History

        return History.read(self._record(model), at, reason)

    def ship(self, name: str, file: Source) -> "Shipment":
        """Write the champion of the model `name`, with its record, as one file for `threatscope lane install`.

        An earlier shipment at `file` is replaced, and any other file is refused.
        """
        from threatscope.api.shipments import Shipment
        from threatscope.release.shipping import ship_champion

        contents, sha256 = ship_champion(self._record(name), Path(file))
        return Shipment(Path(file), sha256, contents.release, contents.bundle.manifest.variant.backend)

    def upgrade(self) -> "Upgrade":
        """Bring a project that an earlier version made up to this one: its flows, its YAML files and its records.

        Your edits are kept. The result lists any that could not be, and its `complete` is then false.
        """
        from threatscope.api.upgrades import Upgrade

        return Upgrade.run(self._paths, self.params)

    def _as_detector(self, model: "Model") -> "Detector":
        return self.detector(model) if isinstance(model, str | os.PathLike) else model

    def _record(self, model: str) -> "Record":
        from threatscope.release.audit_log.record import Record

        return Record(self._paths, self.params.tracking, model)

    def _load_split(self, dataset: str) -> tuple["Dataset", "Shards"]:
        """Return a dataset as the `split` stage left it, and its original image files."""
        from threatscope.datasets.dataset import Dataset
        from threatscope.datasets.storage import Shards

        return Dataset.load(self._paths.derived(dataset, "split")), Shards(self._paths.derived(dataset, "original"))


def choose_dataset(params: Params, name: str | None, classes: Iterable[str]) -> str:
    """Return `name` if the project has that dataset. Without a name, return the one dataset with all of `classes`."""
    if name:
        params.dataset(name)
        return name
    wanted = set(classes)
    fitting = [name for name, dataset in params.datasets.items() if wanted <= set(dataset.ingest.classes or wanted)]
    candidates = fitting or list(params.datasets)
    if len(candidates) != 1:
        raise UsageError(f"Say which dataset to score on, with --dataset: {format_list(candidates)}.")
    return candidates[0]
