"""Times `threatscope check` against Datumaro's import, validation and duplicate search, each from a cold start.

Datumaro needs an environment of its own, named by THREATSCOPE_DATUMARO_PYTHON. Its duplicate search works inside
one subset and it has no reader for the body scans' table, so both get each set as one unsplit COCO file.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import real_data, time_command, time_in_turns
from threatscope.core.files import read_json, write_json

TARGET = 2  # Times as fast as Datumaro.
PEER = """
import sys
import datumaro
from datumaro.plugins.validators import DetectionValidator

dataset = datumaro.Dataset.import_from(sys.argv[1], "coco_instances")
DetectionValidator().validate(dataset)
dataset.transform("ndr", working_subset="default", seed=1)
assert sum(item.media.has_data for item in dataset) == int(sys.argv[2])
"""


def run():
    """Return the seconds of both programs on each real set, and the lowest ratio."""
    if not (peer := os.environ.get("THREATSCOPE_DATUMARO_PYTHON")):
        sys.exit("Install datumaro in another environment, and set THREATSCOPE_DATUMARO_PYTHON to its python.")
    sets = {}
    for name in ("xray", "body", "photos"):
        with tempfile.TemporaryDirectory() as scratch:
            folder, count = _write_as_coco(real_data() / name, Path(scratch))
            tasks = {
                "datumaro": lambda folder=folder, count=count: time_command(folder, peer, "-c", PEER, folder, count),
                "ours": lambda folder=folder: time_command(folder, "threatscope", "check", folder, "--json"),
            }
            seconds = time_in_turns(tasks, 3)
        sets[name] = seconds | {"images": count, "ratio": round(seconds["datumaro"] / seconds["ours"], 2)}
    ratio = min(result["ratio"] for result in sets.values())
    return {"ratio": ratio, "target": TARGET, "met": ratio >= TARGET, "seconds": sets}


def _write_as_coco(source, scratch):
    """Write a dataset as one COCO subset in Datumaro's layout. Return its folder and its number of images."""
    converted = scratch / "converted"
    folder = scratch / "set"
    time_command(scratch, "threatscope", "convert", source, converted, "--to", "coco")
    document = read_json(converted / "annotations.json")
    images = folder / "images" / "default"
    images.mkdir(parents=True)
    for image in document["images"]:
        image.pop("split", None)
        image["file_name"] = Path(shutil.move(converted / image["file_name"], images)).name
    for annotation in document["annotations"]:
        annotation["segmentation"] = []
    write_json(folder / "annotations" / "instances_default.json", document)
    return folder, len(document["images"])
