"""Tells from its first bytes which tool wrote a file. The formats that we know and do not read are named too."""

import re
from functools import lru_cache

from threatscope.datasets.formats.file_tree import FileTree
from threatscope.io.file_names import suffix

# A file of one image's labels shows its format at once. A dataset's may begin with a long list of classes.
HEAD_BYTES = 1 << 18
SIDECAR_HEAD_BYTES = 1 << 13

# The first that fits decides. Each is a name, and the patterns that must all be found.
_JSON = [
    ("coco", r"\A\s*\{", r'"images"\s*:\s*\[\s*\{[^\[\]]*"file_name"'),
    ("labelme", r"\A\s*\{", r'"shapes"\s*:|"imageData"\s*:'),
    ("datumaro", r'"categories"\s*:\s*\{', r'"items"\s*:\s*\[|"dm_format_version"'),
    ("label-studio", r'"data"\s*:\s*\{', r'"(annotations|completions)"\s*:\s*\[', r'\A\s*\[|"result"\s*:'),
    ("label-studio", r"\A\s*\[", r'"annotation_id"\s*:|"original_width"\s*:'),
    ("createml", r"\A\s*\[", r'"image(filename)?"\s*:', r'"annotations?"\s*:\s*\[\s*(\]|\{[^\[\]]*"coordinates")'),
    ("VGG Image Annotator JSON", r'"_via_|"shape_attributes"'),
    ("Supervisely JSON", r'"classTitle"|"geometryType"'),
    ("Labelbox JSON", r'"data_row"\s*:|"Labeled Data"'),
    ("VoTT JSON", r'"asset"\s*:', r'"regions"\s*:'),
    ("Darwin JSON", r'"item"\s*:', r'"slots"\s*:'),
    ("BDD100K JSON", r'"box2d"\s*:'),
    ("GeoJSON", r'"FeatureCollection"'),
    ("SageMaker Ground Truth manifest", r'"source-ref"'),
    ("COCO results", r"\A\s*\[", r'"image_id"', r'"score"'),
    ("coco", r"\A\s*\{", r'"(images|annotations|categories)"\s*:\s*\[', r'"file_name"|"image_id"|"category_id"'),
    ("coco", r"\A\s*\{", r'"images"\s*:\s*\[\s*(\]|\{\s*"id")'),
]
_XML = [
    ("cvat", r"<annotations[\s>]", r"<(image|track|meta)[\s>]"),
    ("voc", r"<(\w+:)?annotation[\s>/]"),
    ("dlib XML", r"<dataset[\s>]", r"<image\s+file="),
]
_TABLES = [
    ("a training log", r"\A\s*epoch\s*,"),
    ("VGG Image Annotator CSV", r"region_shape_attributes"),
    ("Label Studio CSV", r"annotation_id", r"annotator"),
    ("Open Images masks", r"\AMaskPath,"),
    ("YOLO Keras rows", r"(?m)\A.+\.\w{3,4}( \d+(,\d+){4})+\s*$"),
    ("MOT rows", r"\A\d+, ?-?\d+(, ?-?[\d.]+){4,8}(\s|\Z)"),
    ("WIDER FACE rows", r"\.\w{3,4}\r?\n\d+\r?\n([\d.]+ ){4}"),
    ("a table with no header", r"\A[^\n,;]+\.\w{3,4}[,;][^\n]*\d[,;]"),
]
_BY_CONTENT = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson", ".geojson", ".manifest"], _JSON),
    **dict.fromkeys([".csv", ".tsv", ".txt"], _TABLES),
    ".xml": _XML,
}
NOT_LABELS = ("COCO results", "a training log")
BINARY = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods", ".numbers"], "a spreadsheet"),
    **dict.fromkeys([".tfrecord", ".tfrecords", ".record"], "TFRecord"),
    **dict.fromkeys([".npy", ".npz"], "NumPy arrays"),
    **dict.fromkeys([".h5", ".hdf5"], "HDF5"),
    **dict.fromkeys([".pkl", ".pickle"], "a pickle"),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], "an Arrow or Parquet table"),
    **dict.fromkeys([".sqlite", ".sqlite3", ".db"], "a database"),
    **dict.fromkeys([".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".7z", ".rar"], "an archive"),
    **dict.fromkeys([".nii", ".nrrd"], "a mask volume"),
    ".mat": "MATLAB data",
    ".roi": "an ImageJ region",
    ".datum": "Datumaro's binary format",
}


def format_of(tree: FileTree, file: str) -> str | None:
    """Return a file's format: a reader's name, such as `coco`, the description of one with no reader, or None."""
    signatures = _BY_CONTENT.get(suffix(file))
    if signatures is None:
        return BINARY.get(suffix(file))
    head = tree.read_text(file, SIDECAR_HEAD_BYTES if tree.has_image_for(file) else HEAD_BYTES)
    for name, *patterns in signatures:
        if all(re.search(pattern, head, re.IGNORECASE) for pattern in patterns):
            return name
    is_cut_short = len(head) > HEAD_BYTES // 4
    return "coco" if is_cut_short and re.search(r'"(categories|annotations)"\s*:\s*\[', head) else None


def json_files(tree: FileTree, name: str) -> list[str]:
    """Return the JSON files that are in the format called `name`."""
    return [file for file, file_format in _json_formats(tree).items() if file_format == name]


@lru_cache(maxsize=1)
def _json_formats(tree: FileTree) -> dict[str, str | None]:
    return {file: format_of(tree, file) for file in tree.files_with_suffix(".json")}
