"""How every stage that checks a dataset ends."""

from pathlib import Path

from threatscope.data.checks import Verdicts, stop_on_errors
from threatscope.data.dataset import Dataset
from threatscope.data.summary import findings_in_words, in_words
from threatscope.files import write_json
from threatscope.progress import say


def save_if_sound(name: str, dataset: Dataset, verdicts: Verdicts, folder: Path, reported: int = 0) -> None:
    """`reported` counts the findings that earlier stages have printed."""
    stop_on_errors(dataset, lambda rules: f"set datasets.{name}.validate.set_aside.rules: [{', '.join(rules)}]")
    dataset.save(folder)
    write_json(folder / "expectations.json", verdicts)
    say("\n".join([f"{name}: {in_words(dataset)}", *findings_in_words(dataset.found()[reported:])]))
