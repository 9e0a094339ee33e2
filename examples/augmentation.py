"""Two augmentations of your own. Copy this file into a project's parts/ folder, and name one in params.yaml:

augmentation: parts.augmentation:pipeline
augmentation: {path: "parts.augmentation:dead_detector_row", arguments: {chance: 0.2}}
"""

import albumentations

# An Albumentations pipeline fits as it is, with any `bbox_params` or none. Leave out Normalize and ToTensorV2.
pipeline = albumentations.Compose(
    [
        albumentations.VerticalFlip(p=0.5),
        albumentations.RandomBrightnessContrast(brightness_limit=0.1, contrast_limit=0.1, p=0.3),
    ],
    bbox_params=albumentations.BboxParams(format="coco", label_fields=["labels"]),
)


def dead_detector_row(image, boxes, classes, rng, chance=0.1):
    """Black out one row of pixels, as a failed element of a line scanner does.

    `image` is (height, width, 3) RGB bytes, and `boxes` is (N, 4): left, top, right and bottom, in pixels. `classes`
    holds the N names. `rng` is a NumPy generator that is seeded from the run.
    """
    if rng.random() < chance:
        image[rng.integers(len(image))] = 0
    return image, boxes, classes
