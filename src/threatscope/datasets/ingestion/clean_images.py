"""Decides which images without a threat's box are clean. One that may hold a threat is set aside, and named."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from threatscope.config.names import fold
from threatscope.core.errors import format_list
from threatscope.datasets.dataset import Finding
from threatscope.datasets.formats.labels import Doubt, ImageLabels
from threatscope.datasets.formats.unread import UNREAD


def splits_without_labels(entries: Iterable[ImageLabels]) -> set[str]:
    """Return the supplied splits in which no image has labels, although other images have some.

    The labels of such a split were withheld or lost.
    """
    entries = list(entries)
    labelled = {entry.split for entry in entries if entry.labelled}
    return {entry.split for entry in entries if entry.split and labelled} - labelled


def assume_clean(entries: Mapping[str, ImageLabels], shown_as: str) -> list[Finding]:
    """Mark a delivery's unlabelled images as clean, as `--unlabelled clean` asks.

    A split that has no labels at all is left as it is. Returns an error for each such split.
    """
    missing = splits_without_labels(entries.values())
    for entry in entries.values():
        if not (entry.labelled or entry.set_aside or entry.split in missing):
            entry.labelled = entry.assumed = True
    message = (
        "no image of the {} split has labels, so they were probably withheld or not copied, and its images are not "
        "taken as clean. Add the labels. If they are all clean, label them so, or add them as a delivery of their own."
    )
    return [Finding("unlabelled-split", "error", shown_as, message.format(split)) for split in sorted(missing)]


def apply_doubts(entries: Mapping[str, ImageLabels], doubts: Iterable[Doubt], context: Container[str]) -> list[Finding]:
    """Set aside a delivery's images that have no threat's box but may hold a threat, and return the findings.

    An unread file is an error if it casts doubt on an image that the user declared clean. `context` has folded names.
    """
    doubts = list(doubts)
    if not doubts:
        return []
    without_threat = {name for name, entry in entries.items() if all(fold(box.name) in context for box in entry.boxes)}
    assumed = {name for name, entry in entries.items() if entry.assumed}
    unlabelled = assumed | {name for name, entry in entries.items() if not entry.labelled}
    findings = []
    harmless_files = defaultdict(list)  # The unread files that leave no image in doubt, by their message.
    unlabelled_are_doubted = False
    for doubt in doubts:
        images = without_threat.intersection(doubt.images)
        if doubt.any_unlabelled and not unlabelled_are_doubted:
            unlabelled_are_doubted = True  # Once is enough, however many such files there are.
            images |= unlabelled
        if not images:
            if doubt.rule == UNREAD:
                harmless_files[doubt.message].append(doubt.file)
            continue
        if doubt.rule == "missing-image":  # A likeness of names does not outweigh an image's own labels.
            images &= unlabelled
        for name in images:
            _set_aside(entries[name], doubt)
        if doubt.rule == UNREAD:
            message = f"{doubt.message} Until then these images are set aside: {format_list(sorted(images), 3)}."
            findings.append(Finding(UNREAD, "error" if images & assumed else "warning", doubt.file, message))
        elif doubt.rule == "no-box":
            findings += [Finding(doubt.rule, "warning", doubt.file, doubt.message, name) for name in sorted(images)]
    return findings + _harmless_file_warnings(harmless_files)


def _harmless_file_warnings(files_by_message: Mapping[str, list[str]]) -> list[Finding]:
    """Return one warning for each kind of unread file that leaves no image in doubt."""
    findings = []
    for message, files in files_by_message.items():
        others = f" Files like it: {len(files):,}." if len(files) > 1 else ""
        findings.append(Finding(UNREAD, "warning", files[0], message + others))
    return findings


def _set_aside(entry: ImageLabels, doubt: Doubt) -> None:
    """Take an image out of use because of a doubt. If it was only assumed to be clean, it is unlabelled again."""
    if entry.assumed:
        entry.labelled = entry.assumed = False
    if not entry.labelled and not entry.set_aside:
        entry.unlabelled_because = f"By {doubt.file}, it may hold a threat."
    entry.set_aside = entry.set_aside or doubt.rule


def set_aside_unlabelled(entries: Mapping[str, ImageLabels], setting: str | None) -> dict[str, str]:
    """Set aside a delivery's images that have no labels, and return a message for each, by its name.

    `setting` names the setting that would make them clean, or is None if other findings speak against that. The setting
    applies to the whole delivery, so it is advised only if nothing speaks against any image.
    """
    missing = splits_without_labels(entries.values())
    is_any_in_doubt = any(entry.set_aside and not entry.labelled for entry in entries.values())
    messages = {}
    for name, entry in entries.items():
        if entry.labelled:
            continue
        sentences = ["it has no labels, and is set aside.", entry.unlabelled_because]
        if entry.split in missing:
            sentences.append(f"No image of the {entry.split} split has any, so they may have been withheld. Add them.")
        elif setting and not missing and not is_any_in_doubt:
            sentences.append(f"If it was checked and is clean, pass --unlabelled clean or set {setting}: clean.")
        else:
            sentences.append("Add its labels.")
        messages[name] = " ".join(filter(None, sentences))
        entry.set_aside = entry.set_aside or "unlabelled"
    return messages
