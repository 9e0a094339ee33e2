"""The variants that are worth scoring for a model: a backend's files, with each set of shortcuts that would help."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product

from threatscope.core.arrays import Pixels
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.io.images import decode_reduced
from threatscope.models.inference import load_model
from threatscope.models.onnx_export import ExportedModel
from threatscope.models.torch_backend import TorchRunner
from threatscope.runtime.backends.known import backend_named
from threatscope.runtime.bundle import FORMAT, Bundle
from threatscope.runtime.detector import Detector
from threatscope.runtime.inputs import preprocess
from threatscope.runtime.tiling import Tile, choose_shapes
from threatscope.runtime.variant import Target, Variant

SAMPLE_IMAGES = 256  # The images from which the input shapes and the shortcuts are chosen.
MAX_SAMPLE_BYTES = 2**30
CALIBRATION_TILES = 128  # The first tiles of the sample, on which quantisation measures its ranges.
CROP_MARGINS = (0, 8, 24)  # Pixels. A network sees beyond an object, so a wider margin comes closer to the reference.
MIN_SAVING = 0.05  # A shortcut that saves less than this share has hardly been tried, so it stays off.


class VariantCandidates:
    """Makes the variants of one model's weights. It is also the `BuildSource` from which backends build their files."""

    def __init__(self, bundle: Bundle, dataset: Dataset, images: Shards, portable: bool = False) -> None:
        """A `portable` variant is one graph, and does not rest on our JPEG decoder, so that others can run it."""
        self._bundle = bundle.with_changes({}, variant=Variant(), format=FORMAT)
        self._preprocessing = bundle.manifest.preprocessing
        self._dataset = dataset
        self._images = images
        self._portable = portable
        self._model = load_model(self._bundle)

    def reference(self) -> Detector:
        """Return the weights in PyTorch, in single precision and with no shortcut."""
        return Detector(self._bundle, TorchRunner(self._model))

    def for_target(self, target: Target) -> Iterator[Detector]:
        """Yield the variants that run on `target`: first with every shortcut that would help, and then with fewer."""
        files = backend_named(target.backend).build(self, target.precision)
        # Only a graph leaves levels out. A backend that needs no files runs the whole model.
        silent_strides = list(self.exported.silent_strides) if files else []
        jpeg_options = [True, False] if not self._portable and self._reduced_jpeg_helps else [False]
        # On a GPU, crops of many shapes would break the batches up.
        crop_margins = [] if target.device == "cuda" else self._crop_margins_that_help()
        for reduced_jpeg, crop_margin in product(jpeg_options, [*crop_margins, None]):
            tile_shapes = [tile.shape for tile in self._sample_tiles[crop_margin]]
            variant = Variant(
                **target._asdict(),
                crop_margin=crop_margin,
                reduced_jpeg=reduced_jpeg,
                silent_strides=silent_strides,
                shapes=choose_shapes(tile_shapes, self._preprocessing.image_size),
            )
            yield Detector(self._bundle.with_changes(files, variant=variant))

    @cached_property
    def exported(self) -> ExportedModel:
        """The model as ONNX."""
        return self._model.export(self._preprocessing.image_size, self.calibration_inputs, single_graph=self._portable)

    @cached_property
    def calibration_inputs(self) -> list[Pixels]:
        """The network's (H, W, 3) inputs for some training images, without cropping."""
        return [tile.network_input() for tile in self._sample_tiles[None][:CALIBRATION_TILES]]

    @cached_property
    def _sample_tiles(self) -> dict[int | None, list[Tile]]:
        """The tiles of a sample of training images, for each crop margin. None stands for no cropping."""
        images_that_fit = MAX_SAMPLE_BYTES // (3 * self._preprocessing.image_size**2)
        hashes = self._dataset.in_split("train").images["sha256"].unique().sort()
        files = map(self._images.read_bytes, hashes.head(min(SAMPLE_IMAGES, images_that_fit)))
        sample = list(map_in_threads(lambda file: preprocess(file, self._preprocessing, strict=False)[0], files))
        tiles_by_margin = {}
        for margin in (*CROP_MARGINS, None):
            manifest = self._bundle.manifest.model_copy(update={"variant": Variant(crop_margin=margin)})
            tiles_by_margin[margin] = [tile for rgb in sample for tile in manifest.split_into_tiles(rgb)]
        return tiles_by_margin

    def _crop_margins_that_help(self) -> list[int]:
        def input_pixels(margin: int | None) -> int:
            return sum(math.prod(tile.shape) for tile in self._sample_tiles[margin])

        return [margin for margin in CROP_MARGINS if input_pixels(margin) < (1 - MIN_SAVING) * input_pixels(None)]

    @cached_property
    def _reduced_jpeg_helps(self) -> bool:
        """Whether enough validation images are JPEGs so large that they can be decoded at a fraction of their size."""
        preprocessing = self._preprocessing
        if preprocessing.wiener:
            return False  # The filter is defined on the image at its full size.

        def is_reduced(sha256: str) -> bool:
            file = self._images.read_bytes(sha256)
            pixels, (width, _) = decode_reduced(file, preprocessing.window, preprocessing.longer_side, strict=False)
            return pixels.shape[1] < width

        hashes = self._dataset.in_split("val").images["sha256"].sort().head(SAMPLE_IMAGES)
        return sum(map_in_threads(is_reduced, hashes)) >= MIN_SAVING * len(hashes)
