"""A teacher is a model whose detections are taught as labels: a bundle of any network, or the student's own average."""

import logging
import math
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from threatscope.core.arrays import Pixels
from threatscope.core.detections import Detections
from threatscope.core.parallel import map_in_threads, split_into_chunks
from threatscope.datasets.storage import Shards
from threatscope.evaluation.average_precision import match_coco
from threatscope.evaluation.predictions import predictions_table
from threatscope.models.batch import Targets
from threatscope.models.protocol import Model
from threatscope.models.torch_backend import TorchRunner
from threatscope.runtime.bundle import Bundle, Manifest
from threatscope.runtime.detector import Detector
from threatscope.runtime.image_checks import CheckResult
from threatscope.runtime.inputs import PreparedImage, preprocess
from threatscope.runtime.variant import Variant
from threatscope.training.job import Job
from threatscope.training.scored_boxes import as_targets, scale_boxes, select_detections
from threatscope.training.teaching.classes import match_classes
from threatscope.training.teaching.confidence import MIN_SCORE, confident_score, soften
from threatscope.training.teaching.flips import Flip, fuse_boxes

logger = logging.getLogger(__name__)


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
        """Return the job's own teacher. It runs in the variant that it is served in, or on a GPU if it can."""
        assert job.teacher is not None
        bundle = Bundle.load(job.teacher)
        if torch.cuda.is_available() and not bundle.manifest.network.code:
            bundle = bundle.with_changes({}, variant=Variant(device="cuda", precision="fp16"))
        return cls(Detector(bundle), job)

    @classmethod
    def from_student(cls, model: Model, job: Job) -> Self:
        """Return a teacher with a copy of the weights of the job's own model, which is in evaluation mode."""
        fused = deepcopy(model)
        fused.fuse_for_inference()
        info = job.dataset.info
        manifest = Manifest(
            network=job.settings.architecture,
            interface=job.traits.interface,
            classes=info.classes,
            context=info.context,
            preprocessing=job.preprocessing,
            synthetic=info.synthetic,
            files={},
        )
        runner = TorchRunner(fused.to(memory_format=torch.channels_last))
        return cls(Detector(Bundle(job.folder, manifest, {}), runner), job)

    @cached_property
    def confident_score(self) -> float:
        """The score from which a box is taught as a person's label is. It is chosen on the validation images."""
        truth = self.job.validation_subset
        found = self._detect_stored(self.job.shards, truth.images["sha256"].to_list(), [Flip()])
        sizes_wh = truth.images.select("width", "height").rows()
        in_pixels = [scale_boxes(boxes, size_wh) for boxes, size_wh in zip(found, sizes_wh, strict=True)]
        predictions = predictions_table(truth.images["name"], in_pixels, truth.info.classes)
        score = confident_score(match_coco(truth, predictions))
        if score == math.inf and self.job.teacher:
            logger.warning(
                f"{self.job.label}: train.teacher is wrong more often than right on the validation images, whatever "
                "its score, so nothing is learnt from it. Choose another teacher."
            )
        return score

    def label_images(self, shards: Shards, hashes: Sequence[str], flips: Sequence[Flip]) -> list[Detections]:
        """Return each stored image's labels, averaged over `flips`, in shares of its width and height."""
        return [soften(found, self.confident_score) for found in self._detect_stored(shards, hashes, flips)]

    def label_batch(self, rgb: Tensor) -> Targets | None:
        """Return the targets for (B, 3, side, side) training images, or None if none of its boxes can be trusted.

        It sees the images at the scale that it learnt at.
        """
        if self.confident_score == math.inf:
            return None
        side = rgb.shape[-1]
        scaled_side = round(side * self.preprocessing.image_size / self.job.plan.image_size)
        preprocessing = self.preprocessing.model_copy(update={"image_size": scaled_side, "tile": None})
        images = [preprocess(image, preprocessing)[0] for image in rgb.permute(0, 2, 3, 1).numpy()]
        labels = [soften(fuse_boxes([found]), self.confident_score) for found in self._detect(images)]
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
