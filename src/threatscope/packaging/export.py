"""A bundle for a caller without Python: a graph that was scored, and the steps from an image to a decision."""

from pathlib import Path

from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import write_atomically, write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.packaging.variants import MOST_LOSS, Scored, Variants
from threatscope.runtime.bundle import IN_INT8, Bundle, Engine


def export(bundle: Bundle, engine: Engine, dataset: Dataset, original: Shards, out: Path) -> tuple[Scored, Scored]:
    """Returns the reference and what was written. Nothing is written unless it keeps up."""
    variants = Variants(bundle, dataset, original, portable=True)
    if (chosen := variants.fastest(IN_INT8 if engine == "int8" else [engine])) is None:
        raise ThreatscopeError(
            f"Nothing was written: {engine} loses more than {100 * MOST_LOSS:g} points of mAP50 or Pd.\n"
            + "\n".join(f"  {one}" for one in (variants.reference, *variants.tried))
        )
    finished, _ = variants.finished(chosen)
    finished.save(out)
    write_json(out / "variants.json", variants.as_json())
    write_atomically(out / "DECISIONS.md", Path(__file__).with_name("decisions.md").read_bytes())
    return variants.reference, chosen
