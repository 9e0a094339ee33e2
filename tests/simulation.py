"""Simulated test sets and detectors, whose true quality is known."""

import numpy as np

from builders import in_memory, predicted

CLASSES = ("gun", "knife", "scissors")


def scene(rng, groups, per_group):
    """Return a test set, and how easy the threat in each image is to detect.

    Six images in ten show a threat, and a third are hard. The images of a group are alike in ease.
    """
    images = []
    boxes = []
    eases = {}
    for group in range(groups):
        ease = rng.normal(0, 0.5 if per_group > 1 else 0)
        for number in range(per_group):
            name = f"{group}-{number}"
            hard = rng.random() < 1 / 3
            images.append(
                {
                    "name": name,
                    "group": str(group),
                    "split": "test",
                    "uses": 1,
                    "slice:difficulty": "hard" if hard else "normal",
                }
            )
            if rng.random() < 0.6:
                boxes.append((name, CLASSES[rng.integers(3)], 100, 100, 200, 200))
                eases[name] = ease + rng.normal(0, 0.7) - 0.5 * hard
    return in_memory(images, boxes, CLASSES), eases


def detect(rng, truth, eases, skill=1.5):
    """Return a model's predictions. Each call is another model: the same threats are hard, but the noise is new."""

    def score(logit):
        return 1 / (1 + np.exp(-logit))

    rows = []
    for image, name in truth.boxes.select("image", "class").rows():
        ease = eases[image]
        rows.append(
            (
                image,
                name,
                score(skill + ease + rng.normal(0, 1)),
                100,
                100,
                200 + rng.uniform(0, 60),
                200,
            )
        )
    for image in truth.images["name"]:
        rows.append((image, CLASSES[rng.integers(3)], score(rng.normal(-1.8, 1)), 500, 500, 600, 600))
    return predicted(rows)
