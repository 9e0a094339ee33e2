"""Trains stock Ultralytics on our split, set up as well as its options allow for a short run.

On a CPU, Ultralytics refuses half precision and channels-last.
"""

import time
from collections import defaultdict

import torch
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import DetectionModel

from threatscope.core.environment import cores
from threatscope.datasets.dataset import CORNERS

WARMUP_STEPS = 50
ON_CPU = {"device": "cpu", "batch": 8, "nbs": 8}
ON_GPU = {"device": 0, "batch": 32, "nbs": 32, "amp": "bf16", "channels_last": True}


def write_yolo(folder, job):
    """Write a job's training images and their threats as a YOLO dataset, and return the path of its data.yaml.

    Context classes are left out, because they would keep Ultralytics from learning the threats.
    """
    rows = defaultdict(list)
    for image, *box in job.training.threat_boxes.select("image", "class_id", *CORNERS).rows():
        rows[image].append(box)
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    images = job.training.images.select("name", "sha256", "width", "height").rows()
    for number, (name, sha256, w, h) in enumerate(images):
        (folder / "images" / f"{number}.jpg").write_bytes(job.shards.read_bytes(sha256))
        lines = [
            f"{kind} {(x1 + x2) / 2 / w} {(y1 + y2) / 2 / h} {(x2 - x1) / w} {(y2 - y1) / h}\n"
            for kind, x1, y1, x2, y2 in rows[name]
        ]
        (folder / "labels" / f"{number}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(f"train: images\nval: images\nnc: {len(job.dataset.info.classes)}\n")
    return folder / "data.yaml"


class Stock(DetectionTrainer):
    """Ultralytics' trainer with a budget of minutes. It trains the layers of `start`, and does no validation.

    A pretrained backbone gets its own learning rate from `plan`, though Ultralytics has no such option.
    Its learning rate decays by the clock here, because its own schedule counts whole epochs.
    """

    def __init__(self, data, start, plan, minutes, seed):
        self.start = start
        self.backbone_lr = plan.backbone_lr
        self.seconds = 60 * minutes
        settings = {"model": "yolov8n.yaml", "data": str(data), "imgsz": plan.image_size}
        settings |= {"time": minutes / 60, "seed": seed}
        settings |= {"optimizer": "AdamW", "lr0": 0.002, "momentum": 0.9, "warmup_bias_lr": 0.0}
        settings |= {"cache": "ram", "val": False, "plots": False, "deterministic": False}
        settings |= ON_GPU if torch.cuda.is_available() else ON_CPU
        super().__init__(overrides=settings | {"save_dir": str(data.parent / "run")})
        torch.set_num_threads(cores())  # Ultralytics would leave one core idle.
        self.callbacks = {"on_train_batch_start": [Stock._decay]}

    def get_model(self, cfg=None, weights=None, verbose=False):
        model = DetectionModel(cfg, nc=self.data["nc"], verbose=False)
        model.model = self.start.model
        model.save = self.start.save
        return model

    def build_optimizer(self, *args, **kwargs):
        optimiser = super().build_optimizer(*args, **kwargs)
        in_backbone = set(self.start.backbone_parameters())
        for group in list(optimiser.param_groups):
            pretrained = [parameter for parameter in group["params"] if parameter in in_backbone]
            group["params"] = [parameter for parameter in group["params"] if parameter not in in_backbone]
            if pretrained:
                optimiser.add_param_group(group | {"params": pretrained, "lr": self.backbone_lr})
        return optimiser

    def get_dataloader(self, path, batch_size, rank, mode):
        self.args.cache = "ram" if mode == "train" else False
        return super().get_dataloader(path, batch_size, rank, mode)

    def _get_warmup_iterations(self, batches):
        return WARMUP_STEPS

    def _decay(self):
        done = min(1, (time.time() - self.train_time_start) / self.seconds)
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * (1 - done * (1 - self.args.lrf))

    def validate(self):
        return {}, 0.0

    def save_model(self):
        pass

    def final_eval(self):
        pass
