"""What a value of `train.backbone` means: the name of one of timm's models, or the path of weights for one.

Only the value's text is read, so settings can be checked on a machine that has neither timm nor the file.
"""

import re
from pathlib import PurePosixPath

# An architecture and an optional tag. It cannot hold `hf-hub:` or `local-dir:`, which would make timm read a config.
TIMM_NAME = r"[A-Za-z]\w*(?:\.[\w-]+)*"
HUB_FILES = ("model.safetensors", "pytorch_model.bin")  # What a model's folder on Hugging Face calls its weights.
HUB_PATH = "/resolve/main/model.safetensors"  # Follows a model's name on a mirror and in the cache.
_WEIGHTS_SUFFIX = re.compile(r"\.(safetensors|pth\.tar|pth|pt|bin)$")
# The folders between a model's own and its weights: on a mirror, and in huggingface_hub's cache.
_INNER_FOLDERS = re.compile(r"/(resolve/main|snapshots/\w+)$")


def is_backbone_path(value: str) -> bool:
    """Tell whether a value of `train.backbone` is a path instead of a name."""
    return "/" in value or bool(_WEIGHTS_SUFFIX.search(value))


def backbone_name(value: str) -> str:
    """Return timm's name for a value of `train.backbone`. A path gives the name that its file or folder starts with."""
    if re.match(r"(hf[-_]hub|local-dir|https?):", value):
        raise ValueError(
            f"backbone {value} is an address. Give timm's name, such as convnext_atto.d2_in1k, or the path of a file."
        )
    if not is_backbone_path(value):
        if not re.fullmatch(TIMM_NAME, value):
            raise ValueError(f"backbone {value!r} is neither a name, such as convnext_atto.d2_in1k, nor a path.")
        return value

    path = PurePosixPath(value)
    if path.name in HUB_FILES:
        path = path.parent
    last_part = PurePosixPath(_INNER_FOLDERS.sub("", str(path))).name
    stem = _WEIGHTS_SUFFIX.sub("", last_part).rpartition("--")[2]  # huggingface_hub writes models--OWNER--NAME.
    if name := re.match(TIMM_NAME, stem):
        return name[0]
    raise ValueError(f"backbone {value} is not named after a model. Write backbone: NAME and weights: {value}.")


def timm_architecture(name: str) -> str:
    """Return a name without its tag: `convnext_atto` for `convnext_atto.d2_in1k`."""
    return name.partition(".")[0]
