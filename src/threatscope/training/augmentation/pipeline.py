"""The entry point of augmentation. Every training image is made by `Augmentation.make_image`."""

import numpy as np

from threatscope.core.arrays import Pixels
from threatscope.training.augmentation.collage import Collage, CollageSettings
from threatscope.training.augmentation.mosaic import Mosaic
from threatscope.training.augmentation.training_image import RunState, TrainingImage, list_source_images
from threatscope.training.augmentation.user_step import UserStep
from threatscope.training.cache import ImageCache
from threatscope.training.job import Job


class Augmentation:
    """Makes a job's training images, as collages or as mosaics, whichever its plan asks for."""

    def __init__(self, job: Job, cache: ImageCache) -> None:
        self.seed = job.settings.seed
        self.side = job.plan.training_image_size
        settings = job.plan.augmentation
        with_masks = job.traits.interface.has_masks
        part = job.settings.augmentation
        self.user_step = UserStep(part, job.dataset.info.classes, with_masks) if part else None
        self.composer: Collage | Mosaic
        if isinstance(settings, CollageSettings):
            # A window shows too little of a person to learn one from, so a collage has no context boxes.
            sources = list_source_images(job.training, cache, with_context=False, with_masks=with_masks)
            self.composer = Collage(settings, sources, cache, self.side)
        else:
            sources = list_source_images(job.training, cache, with_context=True, with_masks=with_masks)
            self.composer = Mosaic(settings, sources, cache, self.side, self.seed)

    def make_image(self, rgb: Pixels, number: int, state: RunState) -> TrainingImage:
        """Draw the run's `number`th training image into `rgb`, which is (side, side, 3), and return it with labels.

        The result follows from the seed and the arguments alone, so any process can make any image.
        """
        rng = np.random.default_rng([self.seed, number, 1])
        image = self.composer.compose(rgb, number, state, rng)
        if self.user_step:
            self.user_step.apply(image, rng)
        return image
