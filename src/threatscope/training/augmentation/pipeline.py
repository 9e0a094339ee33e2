"""The entry point of augmentation. Every training image is made by `Augmentation.make_image`."""

from collections.abc import Sequence

import numpy as np

from threatscope.core.arrays import Pixels
from threatscope.training.augmentation.collage import Collage, CollageSettings
from threatscope.training.augmentation.mosaic import Mosaic
from threatscope.training.augmentation.served_crops import ServedCrops
from threatscope.training.augmentation.training_image import RunState, SourceImage, TrainingImage, list_source_images
from threatscope.training.augmentation.user_step import UserStep
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job

# Of the training images. The rest show people's labels, which keep a model's mistakes from feeding on themselves.
MAX_MODEL_LABELLED_SHARE = 2 / 3


class Augmentation:
    """Makes a job's training images, as collages or as mosaics, whichever its plan asks for.

    A training image is made either from the dataset's images or from `model_labelled` ones, and never from both.
    """

    def __init__(self, job: Job, cache: ImageCache, model_labelled: Sequence[SourceImage] = ()) -> None:
        self.seed = job.settings.seed
        self.side = job.plan.training_image_size
        self.settings = job.plan.augmentation
        with_masks = job.traits.interface.has_masks
        part = job.settings.augmentation
        self.user_step = UserStep(part, job.dataset.info.classes, with_masks) if part else None
        self.keeps_doubtful = takes_soft_labels(job)

        margin = job.plan.crop_margin
        self.served_crops = None if margin is None else ServedCrops(cache, margin, job.traits.interface.stride)

        sources = list_source_images(job.training, cache, teaches_context(job), with_masks)
        self.composer = self._build_composer(sources, cache)
        self.model_labelled_composer = self._build_composer(list(model_labelled), cache) if model_labelled else None
        self.model_labelled_share = _model_labelled_share(sources, model_labelled)

    def make_image(self, rgb: Pixels, number: int, state: RunState) -> TrainingImage:
        """Draw the run's `number`th training image into `rgb`, which is (side, side, 3), and return it with labels.

        The result follows from the seed and the arguments alone, so any process can make any image.
        """
        rng = np.random.default_rng([self.seed, number, 1])
        if self.model_labelled_composer and self._is_model_labelled(number):
            image = self.model_labelled_composer.compose(rgb, number, state, rng)
            image.is_model_labelled = True
            if not self.keeps_doubtful:
                image.erase_doubtful()
        else:
            image = self.composer.compose(rgb, number, state, rng)
        if self.user_step:
            self.user_step.apply(image, rng)
        return image

    def _build_composer(self, sources: list[SourceImage], cache: ImageCache) -> Collage | Mosaic:
        if isinstance(self.settings, CollageSettings):
            return Collage(self.settings, sources, cache, self.side, self.served_crops)
        return Mosaic(self.settings, sources, cache, self.side, self.seed)

    def _is_model_labelled(self, number: int) -> bool:
        """Spread the model-labelled images evenly through the run, so that each batch has its share."""
        return int((number + 1) * self.model_labelled_share) > int(number * self.model_labelled_share)


def teaches_context(job: Job) -> bool:
    """Return whether context classes are learnt. A collage's window shows too little of a person to learn one from."""
    return not isinstance(job.plan.augmentation, CollageSettings)


def takes_soft_labels(job: Job) -> bool:
    """Return whether a training image's labels may have scores. A user's augmentation would lose track of them."""
    return job.traits.soft_labels and not job.settings.augmentation


def _model_labelled_share(labelled: Sequence[SourceImage], model_labelled: Sequence[SourceImage]) -> float:
    """Return the share of the training images at which each model-labelled object is shown as often as any other."""
    by_people = sum(len(source.classes) for source in labelled)
    by_model = sum(len(source.classes) for source in model_labelled)
    return min(MAX_MODEL_LABELLED_SHARE, by_model / (by_people + by_model))
