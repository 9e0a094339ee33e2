"""Feeds Ultralytics' augmentation from our tables and shards. It never sees the user's files."""

import random
from typing import Any

import cv2
import numpy as np
from ultralytics.data.augment import Compose, RandomPerspective
from ultralytics.data.dataset import YOLODataset

from threatscope.data.dataset import CORNERS, Dataset
from threatscope.data.decode import Pixels
from threatscope.data.geometry import one_polygon, polygons
from threatscope.training.cache import ImageCache

ON_A_THREAT = 0.8  # The other windows fall anywhere, so that backgrounds are seen too.


class TrainingImages(YOLODataset):
    def __init__(self, dataset: Dataset, cache: ImageCache, crop: int | None, hyp: Any) -> None:
        self.source, self.pixels, self.crop = dataset, cache, crop
        super().__init__("", imgsz=hyp.imgsz, hyp=hyp, task=hyp.task, data={"names": dataset.about.classes})

    def get_img_files(self, _: str) -> list[str]:
        return [sha256 for sha256, uses in self.source.images.select("sha256", "uses").rows() for _ in range(uses)]

    def get_labels(self) -> list[dict[str, Any]]:
        by_image: dict[str, list[dict[str, Any]]] = {name: [] for name in self.source.images["name"]}
        # A window shows too little of a person to learn one from.
        taught = self.source.threat_boxes if self.crop else self.source.boxes
        for box in taught.filter(crowd=False).iter_rows(named=True):
            by_image[box["image"]].append(box)
        labels = []
        for image in self.source.images.iter_rows(named=True):
            boxes, size_wh = by_image[image["name"]], (image["width"], image["height"])
            corners = np.array([[box[corner] for corner in CORNERS] for box in boxes]).reshape(-1, 4)
            outlines = [one_polygon(polygons(box["mask"], size_wh)) for box in boxes if self.use_segments]
            label = {
                "im_file": image["sha256"],
                "cls": np.array([box["class_id"] for box in boxes], np.float32).reshape(-1, 1),
                "bboxes": (corners / (size_wh * 2)).astype(np.float32),
                "segments": [(outline / size_wh).astype(np.float32) for outline in outlines],
                "normalized": True,
                "bbox_format": "xyxy",
            }
            labels += [label] * image["uses"]
        return labels

    def load_image(self, index: int, *_: Any, **__: Any) -> tuple[Pixels, tuple[int, ...], tuple[int, ...]]:
        bgr = cv2.cvtColor(self.pixels[self.im_files[index]], cv2.COLOR_RGB2BGR)
        return bgr, bgr.shape[:2], bgr.shape[:2]

    def build_transforms(self, hyp: Any) -> Compose:
        self.cache = "ram"  # Lets mosaics draw on all images, not on those seen last.
        transforms = super().build_transforms(hyp)
        if self.crop:
            transforms[0] = Window(hyp, self.crop)
        return transforms


class Window(RandomPerspective):
    """Ultralytics' random scale and shift, about a threat instead of the image's centre."""

    def __init__(self, hyp: Any, side: int) -> None:
        super().__init__(translate=hyp.translate, scale=hyp.scale, size=(side, side))

    def get_params(self, labels: dict[str, Any]) -> dict[str, Any]:
        params = super().get_params(labels)
        threats = labels["instances"].bboxes
        if len(threats) and random.random() < ON_A_THREAT:
            centre = threats[random.randrange(len(threats))].reshape(2, 2).mean(0)
        else:
            centre = np.array([random.uniform(0.1, 0.9), random.uniform(0.1, 0.9)])
        shift = np.eye(3, dtype=np.float32)
        shift[:2, 2] = (0.5 - centre) * labels["img"].shape[1::-1]
        return params | {"M": params["M"] @ shift}
