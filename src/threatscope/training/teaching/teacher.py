"""A teacher is a model whose detections are taught as labels: a bundle of any network, or the student's own average."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.detections import Detections
from threatscope.core.parallel import map_in_threads, split_into_chunks
from threatscope.datasets.storage import Shards
from threatscope.evaluation.average_precision import match_coco
from threatscope.evaluation.predictions import predictions_table
from threatscope.models.batch import Targets
from threatscope.models.inference import load_model
from threatscope.models.protocol import Model
from threatscope.models.torch_backend import TorchRunner
from threatscope.runtime.bundle import Bundle, Manifest
from threatscope.runtime.detector import Detector
from threatscope.runtime.image_checks import CheckResult
from threatscope.runtime.inputs import PreparedImage, preprocess
from threatscope.runtime.variant import Variant
from threatscope.training.forward import fastest_dtype
from threatscope.training.job import Job
from threatscope.training.scored_boxes import as_targets, scale_boxes, select_detections
from threatscope.training.teaching.classes import match_classes
from threatscope.training.teaching.confidence import MIN_SCORE, confident_scores, soften
from threatscope.training.teaching.flips import Flip, fuse_boxes

logger = logging.getLogger(__name__)

MAX_HALF_PRECISION_SIZE = 640  # Pixels. In a larger image, bfloat16 would move a box's edge by over 2 pixels.


class Teacher:
    """Labels images for a job's student. Its labels have the student's class ids, and a score of 1 if it is sure."""

    def __init__(self, detector: Detector, job: Job) -> None:
        self.detector = detector
        self.job = job
        self.student_ids, self.known_classes = match_classes(detector.manifest.classes, job)
        self.preprocessing = detector.manifest.preprocessing
        if job.shards.wiener:  # The job's images have been filtered already.
            self.preprocessing = self.preprocessing.model_copy(update={"wiener": None})

    @classmethod
    def from_bundle(cls, job: Job) -> Self:
        """Return the job's own teacher. It runs from its graph if it has one, unless PyTorch has a GPU for it."""
        assert job.teacher is not None
        bundle = Bundle.load(job.teacher)
        manifest = bundle.manifest
        if manifest.network.code or (manifest.variant.backend != "torch" and not torch.cuda.is_available()):
            return cls(Detector(bundle), job)
        return cls(
            _torch_detector(load_model(bundle), manifest.model_copy(update={"variant": Variant()}), job.teacher), job
        )

    @classmethod
    def from_student(cls, model: Model, job: Job) -> Self:
        """Return a teacher that runs a copy of the job's own model, in evaluation mode. The copy is fused here."""
        model.fuse_for_inference()
        info = job.dataset.info
        manifest = Manifest(
            network=job.settings.architecture,
            interface=job.traits.interface,
            classes=info.classes,
            context=info.context,
            preprocessing=job.preprocessing,
            variant=job.variant,
            synthetic=info.synthetic,
            files={},
        )
        return cls(_torch_detector(model.to(memory_format=torch.channels_last), manifest, job.folder), job)

    @cached_property
    def confident_scores(self) -> Floats:
        """Each class's score from which a box counts as much as a person's label, chosen on validation images."""
        truth = self.job.validation_subset
        found = self._detect_stored(self.job.shards, truth.images["sha256"].to_list(), [Flip()])
        sizes_wh = truth.images.select("width", "height").rows()
        in_pixels = [scale_boxes(boxes, size_wh) for boxes, size_wh in zip(found, sizes_wh, strict=True)]
        predictions = predictions_table(truth.images["name"], in_pixels, truth.info.classes)
        scores = confident_scores(match_coco(truth, predictions), truth.info.classes)
        if np.isinf(scores).all() and self.job.teacher:
            logger.warning(
                f"{self.job.label}: train.teacher is wrong more often than right on the validation images, whatever "
                "its score, so nothing is learnt from it. Choose another teacher."
            )
        return scores

    def label_images(self, shards: Shards, hashes: Sequence[str], flips: Sequence[Flip]) -> list[Detections]:
        """Return each stored image's labels, averaged over `flips`, in shares of its width and height."""
        return [soften(found, self.confident_scores) for found in self._detect_stored(shards, hashes, flips)]

    def label_batch(self, rgb: Tensor) -> Targets | None:
        """Return the targets for (B, 3, side, side) training images, or None if none of its boxes can be trusted.

        It sees the images at the scale that it learnt at.
        """
        if np.isinf(self.confident_scores).all():
            return None
        side = rgb.shape[-1]
        scaled_side = round(side * self.preprocessing.image_size / self.job.plan.image_size)
        preprocessing = self.preprocessing.model_copy(update={"image_size": scaled_side, "tile": None})
        images = [preprocess(image, preprocessing)[0] for image in rgb.permute(0, 2, 3, 1).numpy()]
        labels = [soften(fuse_boxes([found]), self.confident_scores) for found in self._detect(images)]
        if not self.job.traits.soft_labels:
            return as_targets([select_detections(boxes, boxes.scores == 1) for boxes in labels], side=1)
        known_classes = torch.from_numpy(self.known_classes).expand(len(labels), -1)
        return as_targets(labels, side=1)._replace(known_classes=known_classes)

    def _detect_stored(self, shards: Shards, hashes: Sequence[str], flips: Sequence[Flip]) -> list[Detections]:
        images = map_in_threads(lambda sha256: preprocess(shards.pixels(sha256), self.preprocessing)[0], hashes)
        fused = []
        for chunk in split_into_chunks(images, np.size):
            by_flip = [self._detect_flipped(chunk, flip) for flip in flips]
            fused += [fuse_boxes(views) for views in zip(*by_flip, strict=True)]
        return fused

    def _detect_flipped(self, images: list[Pixels], flip: Flip) -> list[Detections]:
        found = self._detect([flip.apply(rgb) for rgb in images])
        return [boxes._replace(boxes_xyxy=flip.undo(boxes.boxes_xyxy)) for boxes in found]

    def _detect(self, images: list[Pixels]) -> list[Detections]:
        """Return the boxes of the student's classes in images at the teacher's scale, in shares of their sides."""
        prepared = [PreparedImage(rgb, (1, 1), CheckResult()) for rgb in images]
        found = self.detector.predict_prepared(prepared, MIN_SCORE)
        renumbered = [boxes._replace(class_ids=self.student_ids[boxes.class_ids]) for boxes in found]
        return [select_detections(boxes, boxes.class_ids >= 0) for boxes in renumbered]


def _torch_detector(model: Model, manifest: Manifest, folder: Path) -> Detector:
    """Return a detector for a fused model, in half precision if that is faster. `folder` names it in errors."""
    is_faster = fastest_dtype(next(model.parameters()).device) != torch.float32
    is_precise_enough = model.traits.half_precision and manifest.preprocessing.image_size <= MAX_HALF_PRECISION_SIZE
    return Detector(Bundle(folder, manifest, {}), TorchRunner(model, half=is_faster and is_precise_enough))
