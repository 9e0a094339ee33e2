"""A dataset's files, and the search for the image that a label means."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import takewhile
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


def list_files(root: Path) -> list[str]:
    """Sorted paths below `root`, without hidden files and what archivers and file managers leave behind."""

    def walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in above:  # A link back up the tree.
            return
        for entry in list(os.scandir(folder)):
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _JUNK:
                continue
            if not entry.name.isascii() and re.search("[\udc80-\udcff]", entry.name):
                raise ThreatscopeError(f"{entry.path!a}: the file's name is not UTF-8. Rename it.")
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            elif entry.is_file() or entry.is_symlink():
                yield prefix + entry.name

    return sorted(walk(str(root), "", frozenset()))


def as_text(raw: bytes, otherwise: str = "cp1252") -> str:
    return (raw and UnicodeDammit(raw, user_encodings=["utf-8", otherwise]).unicode_markup) or ""


def name_prefixes(name: str) -> list[str]:
    """The name, then what is left as its last words are cut off one by one: `a_b (1)`, `a_b`, `a`."""
    return [name, *(name[: found.start()] for found in reversed(list(re.finditer(r"[ ._-]+", name))))]


def parse_split_name(word: str) -> str | None:
    found = re.fullmatch(rf"{_SPLIT}(?:[ _-]?(?:{_KIND}|set|data))?", word.strip().lower())
    return found and {"tr": "train", "va": "val", "te": "test"}[found[1][:2]]


@lru_cache(maxsize=4096)
def split_of_folder(folder: str) -> str | None:
    return next(filter(None, map(parse_split_name, reversed(folder.split("/")))), None)


def split_of_file(name: str) -> str | None:
    """The split that a file of labels names, as `instances_val2017.json` and `valid/boxes.csv` do."""
    named = set(filter(None, map(parse_split_name, words(stem(name)))))
    return named.pop() if len(named) == 1 else split_of_folder(posixpath.dirname(name))


@lru_cache(maxsize=4096)
def _place(folder: str) -> tuple[str, ...]:
    return tuple(parse_split_name(word) or word for word in words(folder) if not re.fullmatch(_KIND, word))


class FileTree:
    def __init__(self, root: Path, files: Iterable[str], shown_as: str) -> None:
        self.root, self.shown_as = root, shown_as
        self.files = list(files)
        self.images = [name for name in self.files if suffix(name) in SUFFIXES]

    def without(self, files: Container[str]) -> "FileTree":
        return FileTree(self.root, (name for name in self.files if name not in files), self.shown_as)

    @cached_property
    def folders(self) -> set[str]:
        """The folders that hold files, each with a slash in front."""
        return {"/" + posixpath.dirname(name) for name in self.files}

    def ending(self, *suffixes: str) -> list[str]:
        return [name for name in self.files if name.lower().endswith(suffixes)]

    def called(self, *names: str) -> list[str]:
        return [name for name in self.ending(*names) if posixpath.basename(name).lower() in names]

    def show(self, name: str) -> str:
        """A file as messages name it."""
        return posixpath.join(self.shown_as, name)

    def inside(self, shown: str) -> str:
        """The file that messages name as `shown`."""
        return shown.removeprefix(self.show(""))

    def head(self, name: str, count: int) -> bytes:
        with (self.root / name).open("rb") as file:
            return file.read(count)

    def text(self, name: str, first_bytes: int | None = None) -> str:
        with open(os.path.join(self.root, name), "rb") as file:  # noqa: PTH118, PTH123
            if first_bytes is None and os.fstat(file.fileno()).st_size > MAX_LABEL_BYTES:
                raise ThreatscopeError(f"{self.show(name)} is over the limit of {MAX_LABEL_BYTES >> 30} GiB. Split it.")
            raw = file.read(first_bytes)
        return as_text(raw)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        images = defaultdict(list)
        for name in self.images:
            images[_key(posixpath.basename(name))].append(name)
        return dict(images)

    @cached_property
    def _by_place(self) -> dict[tuple[str, ...], list[str]]:
        """Only for stems that repeat, as frame numbers do."""
        images = defaultdict(list)
        for key, names in self._by_stem.items():
            for name in names if len(names) > 1 else ():
                images[key, *_place(posixpath.dirname(name))].append(name)
        return dict(images)

    @cached_property
    def _places(self) -> set[tuple[str, ...]]:
        return {_place(posixpath.dirname(name)) for name in self.images}

    def has_image_for(self, label_file: str) -> bool:
        return _key(stem(label_file)) in self._by_stem

    def images_called(self, name: str, for_file: str = "") -> list[str]:
        """The images with this stem or this file name's, in any folder but those of other splits than `for_file`."""
        split = split_of_folder(posixpath.dirname(for_file))
        images = self._by_stem.get(_key(name), [])
        return [image for image in images if not split or split_of_folder(posixpath.dirname(image)) in (None, split)]

    def image_for(self, label_file: str) -> str | None:
        """The image that a file of its own labels, by having the same stem in the same place."""
        key, folder = _key(stem(label_file)), posixpath.dirname(label_file)
        found = self._by_place.get((key, *_place(folder))) or self._by_stem.get(key, [])
        exact = [name for name in found if stem(label_file) in (stem(name), posixpath.basename(name))]
        return self._one_within(exact or found, [folder], split_of_folder(folder))

    def image_named(self, reference: str, named_in: str) -> str | None:
        """The image that a file's text names: by a path that may be another machine's, a name or a bare stem."""
        folder, base = posixpath.split(reference.strip().replace("\\", "/"))
        key, home = _key(base), posixpath.dirname(named_in)
        # Where it may lie, the surest first: beside the file, then under ever shorter tails of its path.
        parts = folder.split("/")
        folders = [
            posixpath.normpath(posixpath.join(home, folder)),
            *("/".join(parts[at:]) for at in range(len(parts))),
        ]
        placed = (self._by_place.get((key, *_place(own))) for own in folders if _place(own))
        found = next(filter(None, placed), self._by_stem.get(key, []))
        split = split_of_folder(folder) or split_of_folder(home)
        if split is None and (named := split_of_file(named_in)) in self._splits:
            split = named
        if len(found) > 1:
            hints = set(words(posixpath.splitext(named_in)[0]))

            def closeness(name: str) -> tuple[bool, int, bool, int, bool, bool]:
                own = posixpath.dirname(name)
                backwards = (reversed(fold(path).split("/")) for path in (own, folder))
                return (
                    fold(posixpath.basename(name)) == fold(base),
                    len(list(takewhile(bool, map(str.__eq__, *backwards)))),
                    split is not None and split_of_folder(own) == split,
                    len(hints & set(_place(own))),
                    _place(own) == _place(folders[0]),
                    name.endswith(base),
                )

            best = max(map(closeness, found))
            found = [name for name in found if closeness(name) == best]
        return self._one_within(found, folders if folder else [], split)

    @cached_property
    def _splits(self) -> set[str]:
        return set(filter(None, (split_of_folder(posixpath.dirname(name)) for name in self.images)))

    def _one_within(self, found: list[str], folders: list[str], split: str | None) -> str | None:
        """Each split or camera may count its images from 1. A label whose image is gone must not land on another's."""
        meant = [place for folder in folders if (place := _place(folder)) and place in self._places]
        return _one(
            [
                name
                for name in found
                if (not meant or _place(posixpath.dirname(name)) in meant)
                and (split is None or split_of_folder(posixpath.dirname(name)) in (None, split))
            ]
        )


def _key(name: str) -> str:
    """An image's stem, from its file's name or from a name that is a stem already."""
    return fold(remove_tag(stem(name) if suffix(name) in SUFFIXES else name))


def _one(images: list[str]) -> str | None:
    if len(images) > 1:
        raise AmbiguousImageError(images)
    return images[0] if images else None
