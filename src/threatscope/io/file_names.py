"""Takes apart file names that are kept as text with forward slashes, as in datasets and on S3."""

import posixpath


def stem(name: str) -> str:
    """Return the file's name without its folder and suffix: `bag` for `train/bag.JPG`."""
    return posixpath.splitext(posixpath.basename(name))[0]


def suffix(name: str) -> str:
    """Return the file's suffix in lower case: `.jpg` for `train/bag.JPG`."""
    return posixpath.splitext(name)[1].lower()
