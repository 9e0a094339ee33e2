"""Lists a delivery's files, and finds the image that a label refers to."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path

from bs4 import UnicodeDammit

from threatscope.config.names import fold, words
from threatscope.core.errors import ThreatscopeError
from threatscope.io.file_names import stem, suffix
from threatscope.io.images import SUFFIXES
from threatscope.io.review_tags import remove_tag

MAX_LABEL_BYTES = 2 << 30
_JUNK = {"__macosx", "thumbs.db", "desktop.ini"}
_SPLIT = r"(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)\d*"
# Words that say what a folder holds, not which images: `train/images` and `train/labels` are one place.
_KIND = r"(?:jpeg)?(?:images?|imgs?|labels?|annotations?|anns?|jpe?gs?|pngs?|txts?|xmls?)"


class AmbiguousImageError(Exception):
    """A label fits several images."""

    def __init__(self, images: list[str]) -> None:
        super().__init__(f"it fits both {images[0]} and {images[1]}. Name the image by its path, or rename one.")
        self.images = images


class UnreadableFileError(ThreatscopeError):
    """A label file cannot be read at all. `problem` is the message without the file's name."""

    def __init__(self, shown: str, problem: str) -> None:
        super().__init__(f"{shown} {problem}")
        self.problem = problem


def list_files(root: Path) -> list[str]:
    """Return the sorted paths below `root`, without hidden files and what archivers and file managers leave behind."""

    def walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in ancestors:  # A link back up the tree.
            return
        for entry in list(os.scandir(folder)):
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _JUNK:
                continue
            if not entry.name.isascii() and re.search("[\udc80-\udcff]", entry.name):
                raise ThreatscopeError(f"{entry.path!a}: the file's name is not UTF-8. Rename it.")
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
            elif entry.is_file() or entry.is_symlink():
                yield prefix + entry.name

    return sorted(walk(str(root), "", frozenset()))


def decode_text(raw: bytes, otherwise: str = "cp1252") -> str:
    """Decode bytes by their byte-order mark, or else as UTF-8, or else in the encoding `otherwise`."""
    return (raw and UnicodeDammit(raw, user_encodings=["utf-8", otherwise]).unicode_markup) or ""


def name_prefixes(name: str) -> list[str]:
    """Return the name, and then what is left as its last words are cut off one by one: `a_b (1)`, `a_b`, `a`."""
    return [name, *(name[: match.start()] for match in reversed(list(re.finditer(r"[ ._-]+", name))))]


def parse_split_name(word: str) -> str | None:
    """Return `train`, `val` or `test` for a word such as `Training`, `valid` or `test2017`, or else None."""
    match = re.fullmatch(rf"{_SPLIT}(?:[ _-]?(?:{_KIND}|set|data))?", word.strip().lower())
    return match and {"tr": "train", "va": "val", "te": "test"}[match[1][:2]]


@lru_cache(maxsize=4096)
def split_of_folder(folder: str) -> str | None:
    """Return the split that the innermost of a path's folders is named for, or None."""
    return next(filter(None, map(parse_split_name, reversed(folder.split("/")))), None)


def split_of_file(name: str) -> str | None:
    """Return the split that a label file's path names, as `instances_val2017.json` and `valid/boxes.csv` do."""
    named = set(filter(None, map(parse_split_name, words(stem(name)))))
    return named.pop() if len(named) == 1 else split_of_folder(posixpath.dirname(name))


@lru_cache(maxsize=4096)
def _folder_key(folder: str) -> tuple[str, ...]:
    """Return the words of a path that say which images it holds. `train/images` and `train/labels` share a key."""
    return tuple(parse_split_name(word) or word for word in words(folder) if not re.fullmatch(_KIND, word))


class FileTree:
    """The files of one delivery. Their names are relative to `root`, which messages call `shown_as`."""

    def __init__(self, root: Path, files: Iterable[str], shown_as: str) -> None:
        self.root = root
        self.shown_as = shown_as
        self.files = list(files)
        self.images = [name for name in self.files if suffix(name) in SUFFIXES]

    def without(self, files: Container[str]) -> "FileTree":
        """Return a tree that lacks these files."""
        return FileTree(self.root, (name for name in self.files if name not in files), self.shown_as)

    @cached_property
    def folders(self) -> set[str]:
        """The folders that hold files, each with a slash in front."""
        return {"/" + posixpath.dirname(name) for name in self.files}

    def files_with_suffix(self, *suffixes: str) -> list[str]:
        """Return the files whose names end in one of the lower-case `suffixes`."""
        return [name for name in self.files if name.lower().endswith(suffixes)]

    def files_named(self, *names: str) -> list[str]:
        """Return the files, in any folder, that have one of the lower-case `names`."""
        return [name for name in self.files_with_suffix(*names) if posixpath.basename(name).lower() in names]

    def show(self, name: str) -> str:
        """Return a file's path as messages name it."""
        return posixpath.join(self.shown_as, name)

    def name_from_shown(self, shown: str) -> str:
        """Return the name inside the tree of a path that `show` returned."""
        return shown.removeprefix(self.show(""))

    def read_bytes(self, name: str, count: int) -> bytes:
        """Return the first `count` bytes of a file."""
        with (self.root / name).open("rb") as file:
            return file.read(count)

    def read_text(self, name: str, first_bytes: int | None = None) -> str:
        """Return a file's text, or that of its `first_bytes`. Raises UnreadableFileError if it is too large."""
        with open(os.path.join(self.root, name), "rb") as file:  # noqa: PTH118, PTH123
            if first_bytes is None and os.fstat(file.fileno()).st_size > MAX_LABEL_BYTES:
                raise UnreadableFileError(
                    self.show(name), f"is over the limit of {MAX_LABEL_BYTES >> 30} GiB. Split it."
                )
            raw = file.read(first_bytes)
        return decode_text(raw)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        images = defaultdict(list)
        for name in self.images:
            images[_image_key(posixpath.basename(name))].append(name)
        return dict(images)

    @cached_property
    def _by_stem_and_folder(self) -> dict[tuple[str, ...], list[str]]:
        """The images whose stem repeats, as frame numbers do, by their stem and their folder's key."""
        images = defaultdict(list)
        for key, names in self._by_stem.items():
            for name in names if len(names) > 1 else ():
                images[key, *_folder_key(posixpath.dirname(name))].append(name)
        return dict(images)

    @cached_property
    def _folder_keys(self) -> set[tuple[str, ...]]:
        return {_folder_key(posixpath.dirname(name)) for name in self.images}

    def has_image_for(self, label_file: str) -> bool:
        """Return whether any image, in any folder, has the label file's stem."""
        return _image_key(stem(label_file)) in self._by_stem

    def images_with_stem(self, name: str, for_file: str = "") -> list[str]:
        """Return the images that have the stem of `name`, except those in another split than the file `for_file`."""
        split = split_of_folder(posixpath.dirname(for_file))
        images = self._by_stem.get(_image_key(name), [])
        return [image for image in images if not split or split_of_folder(posixpath.dirname(image)) in (None, split)]

    def image_for(self, label_file: str) -> str | None:
        """Return the image that has a label file's stem, in the matching folder if several have it.

        Returns None if there is none. Raises AmbiguousImageError if several fit equally well.
        """
        key = _image_key(stem(label_file))
        folder = posixpath.dirname(label_file)
        candidates = self._by_stem_and_folder.get((key, *_folder_key(folder))) or self._by_stem.get(key, [])
        exact = [name for name in candidates if stem(label_file) in (stem(name), posixpath.basename(name))]
        return self._only_image_within(exact or candidates, [folder], split_of_folder(folder))

    def image_named(self, reference: str, named_in: str) -> str | None:
        """Return the image that the label file `named_in` refers to by `reference`.

        The reference is a bare stem, a file name, or a path that may be another machine's. Returns None if no image
        fits. Raises AmbiguousImageError if several fit equally well.
        """
        folder, file_name = posixpath.split(reference.strip().replace("\\", "/"))
        key = _image_key(file_name)
        label_folder = posixpath.dirname(named_in)
        # Where it may lie, the surest first: relative to the label file, then under ever shorter tails of its path.
        relative_folder = posixpath.normpath(posixpath.join(label_folder, folder))
        parts = folder.split("/")
        folders = [relative_folder, *("/".join(parts[start:]) for start in range(len(parts)))]
        in_folders = (self._by_stem_and_folder.get((key, *_folder_key(path))) for path in folders if _folder_key(path))
        candidates = next(filter(None, in_folders), self._by_stem.get(key, []))
        split = split_of_folder(folder) or split_of_folder(label_folder)
        if split is None and self._splits and split_of_file(named_in) in self._splits:
            split = split_of_file(named_in)
        if len(candidates) > 1:
            label_file_words = set(words(posixpath.splitext(named_in)[0]))

            def closeness(image: str) -> tuple[bool, int, bool, int, bool, bool]:
                """Return the signs that `image` is the one meant, the strongest first."""
                image_folder = posixpath.dirname(image)
                return (
                    fold(posixpath.basename(image)) == fold(file_name),
                    _shared_tail_length(image_folder, folder),
                    split is not None and split_of_folder(image_folder) == split,
                    len(label_file_words & set(_folder_key(image_folder))),
                    _folder_key(image_folder) == _folder_key(relative_folder),
                    image.endswith(file_name),
                )

            best = max(map(closeness, candidates))
            candidates = [image for image in candidates if closeness(image) == best]
        return self._only_image_within(candidates, folders if folder else [], split)

    @cached_property
    def _splits(self) -> set[str]:
        return set(filter(None, (split_of_folder(posixpath.dirname(name)) for name in self.images)))

    def _only_image_within(self, candidates: list[str], folders: list[str], split: str | None) -> str | None:
        """Return the one candidate in `split`, and in one of `folders` if any of those has images.

        Each split or camera may count its images from 1, and a label whose image is gone must not land on another's.
        """
        wanted_keys = [key for key in map(_folder_key, folders) if key and key in self._folder_keys]
        images = []
        for image in candidates:
            folder = posixpath.dirname(image)
            is_in_folder = not wanted_keys or _folder_key(folder) in wanted_keys
            is_in_split = split is None or split_of_folder(folder) in (None, split)
            if is_in_folder and is_in_split:
                images.append(image)
        if len(images) > 1:
            raise AmbiguousImageError(images)
        return images[0] if images else None


def _image_key(name: str) -> str:
    """Return the folded stem by which images are looked up, from a file's name or from a stem."""
    return fold(remove_tag(stem(name) if suffix(name) in SUFFIXES else name))


def _shared_tail_length(first: str, second: str) -> int:
    """Return how many folders two paths have in common at their ends."""
    backwards = [fold(path).split("/")[::-1] for path in (first, second)]
    return len(posixpath.commonprefix(backwards))
