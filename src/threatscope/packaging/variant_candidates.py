"""The variants of one model's weights: the reference, and one for each target. All take the same shortcuts."""

from functools import cached_property

from threatscope.core.arrays import Pixels
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.models.inference import load_model
from threatscope.models.onnx_export import ExportedModel
from threatscope.models.torch_backend import TorchRunner
from threatscope.runtime.backends.known import backend_named
from threatscope.runtime.bundle import FORMAT, Bundle
from threatscope.runtime.detector import Detector
from threatscope.runtime.inputs import preprocess
from threatscope.runtime.tiling import Tile, choose_shapes
from threatscope.runtime.variant import Target, Variant

SAMPLE_IMAGES = 256  # The images from which the input shapes are chosen.
MAX_SAMPLE_BYTES = 2**30
CALIBRATION_TILES = 128  # The first tiles of the sample, on which quantisation measures its ranges.


class VariantCandidates:
    """Makes the variants of one model's weights. It is also the `BuildSource` from which backends build their files.

    The crop and the reduced decoding are those of `bundle`, with which the network was trained.
    """

    def __init__(self, bundle: Bundle, dataset: Dataset, images: Shards, portable: bool = False) -> None:
        """A `portable` variant is one graph, and does not rest on our JPEG decoder, so that others can run it."""
        trained = bundle.manifest.variant
        shortcuts = Variant(crop_margin=trained.crop_margin, reduced_jpeg=trained.reduced_jpeg and not portable)
        self._bundle = bundle.with_changes({}, variant=shortcuts, format=FORMAT)
        self._preprocessing = bundle.manifest.preprocessing
        self._dataset = dataset
        self._images = images
        self._portable = portable
        self._model = load_model(self._bundle)

    def reference(self) -> Detector:
        """Return the weights in PyTorch, in single precision. Its inputs are those of every other variant."""
        return Detector(self._bundle.with_changes({}, variant=self._reference_variant), TorchRunner(self._model))

    def for_target(self, target: Target) -> Detector:
        """Return the variant that runs on `target`."""
        files = backend_named(target.backend).build(self, target.precision)
        # Only a graph leaves levels out. A backend that needs no files runs the whole model.
        silent_strides = list(self.exported.silent_strides) if files else []
        variant = self._reference_variant.model_copy(update=target._asdict() | {"silent_strides": silent_strides})
        return Detector(self._bundle.with_changes(files, variant=variant))

    @cached_property
    def exported(self) -> ExportedModel:
        """The model as ONNX."""
        return self._model.export(self._preprocessing.image_size, self.calibration_inputs, single_graph=self._portable)

    @cached_property
    def calibration_inputs(self) -> list[Pixels]:
        """The network's (H, W, 3) inputs for some training images."""
        return [tile.network_input() for tile in self._sample_tiles[:CALIBRATION_TILES]]

    @cached_property
    def _reference_variant(self) -> Variant:
        shapes = choose_shapes([tile.shape for tile in self._sample_tiles], self._preprocessing.image_size)
        return self._bundle.manifest.variant.model_copy(update={"shapes": shapes})

    @cached_property
    def _sample_tiles(self) -> list[Tile]:
        """The tiles of a sample of training images."""
        manifest = self._bundle.manifest
        images_that_fit = MAX_SAMPLE_BYTES // (3 * self._preprocessing.image_size**2)
        hashes = self._dataset.in_split("train").images["sha256"].unique().sort()

        def tiles_of(sha256: str) -> list[Tile]:
            file = self._images.read_bytes(sha256)
            rgb, _ = preprocess(file, self._preprocessing, manifest.variant.reduced_jpeg, strict=False)
            return manifest.split_into_tiles(rgb)

        tiles_by_image = map_in_threads(tiles_of, hashes.head(min(SAMPLE_IMAGES, images_that_fit)))
        return [tile for tiles in tiles_by_image for tile in tiles]
