"""What the YOLOs and RT-DETR share as models."""

from torch import Tensor
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.torch_utils import get_flops

from threatscope.core.errors import ThreatscopeError
from threatscope.models.batch import Batch
from threatscope.models.protocol import Model, NumberedLayer

WEIGHTS_URL = "https://github.com/ultralytics/assets/releases/download/v8.4.0"


class UltralyticsModel(Model, DetectionModel):
    """Ultralytics' model, with our protocol added. Subclassing it keeps the names of its weights.

    `self.model` is the sequence of its layers, of which the last is the head. Each layer has its number as `i`, and
    the numbers of its inputs as `f`.
    """

    def fuse_for_inference(self) -> None:
        self.fuse(verbose=False)

    def count_flops(self, image_size: int) -> float:
        """Count as Ultralytics does, so that the figure compares with the papers'."""
        gflops = get_flops(self, image_size)
        if not gflops:  # get_flops turns every error into 0.0.
            raise ThreatscopeError("The network's operations could not be counted. Reinstall ultralytics-thop.")
        return gflops * 1e9

    def numbered_layers(self) -> list[NumberedLayer]:
        return [NumberedLayer(layer, layer.f) for layer in self.model]

    def scopes_after_backbone(self) -> list[str]:
        """Return the ONNX scopes of the neck's and the head's layers."""
        return [f"/model.{number}/" for number in range(len(self.yaml["backbone"]), len(self.model))]


def as_ultralytics_batch(batch: Batch) -> dict[str, Tensor]:
    """Return a batch as the dictionary that Ultralytics' losses read."""
    targets = batch.targets
    tensors = {
        "img": batch.images,
        "batch_idx": targets.image_indices.float(),
        "cls": targets.class_ids.float()[:, None],
        "bboxes": targets.boxes_cxcywh,
    }
    if targets.masks is not None:
        tensors["masks"] = targets.masks.float()
    return tensors
