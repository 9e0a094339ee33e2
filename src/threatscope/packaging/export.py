"""Exports a bundle for a caller without Python: a graph that was scored, and the steps from an image to a decision."""

from pathlib import Path

from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically, write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.packaging.accuracy_check import MAX_LOSS, ScoredVariant, compare_variants
from threatscope.packaging.finishing import finish_bundle
from threatscope.packaging.variant_candidates import VariantCandidates
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.variant import NAMED_TARGETS

# The targets that each value of `export --format` tries, in order.
TARGETS_BY_FORMAT = {"onnx": ["onnx"], "openvino": ["openvino"], "int8": ["int8", "int8-backbone"]}


def export(
    bundle: Bundle, export_format: str, dataset: Dataset, images: Shards, out: Path
) -> tuple[ScoredVariant, ScoredVariant]:
    """Write the model to `out` as one graph with thresholds of its own. Returns the reference and what was written.

    Nothing is written unless the graph scores as well as the reference on the dataset's validation images.
    """
    targets = [NAMED_TARGETS[name] for name in TARGETS_BY_FORMAT[export_format]]
    candidates = VariantCandidates(bundle, dataset, images, portable=True)
    comparison = compare_variants(candidates, targets, dataset, images)
    if comparison.accepted is None:
        figures = "\n".join(f"  {variant}" for variant in comparison.all_scored)
        raise ThreatscopeError(
            f"Nothing was written: {export_format} loses more than {100 * MAX_LOSS:g} points of mAP50 or Pd.\n{figures}"
        )
    exported, _ = finish_bundle(comparison.accepted, dataset, images)
    exported.save(out)
    write_json(out / "variants.json", comparison.as_json())
    write_atomically(out / "DECISIONS.md", Path(__file__).with_name("decisions.md").read_bytes())
    return comparison.reference, comparison.accepted
