"""Errors that users are meant to read. A message names the file, what was found and what to do."""

import re
from collections.abc import Iterable


class ThreatscopeError(Exception):
    """The work was refused. The command exits with `status` and shows no traceback."""

    status = 1


class UsageError(ThreatscopeError):
    """The call itself is wrong: a path, a name or an option."""

    status = 2


class ImageError(ThreatscopeError):
    """An image cannot be decoded."""


class WindowError(ImageError):
    """An image has more than 8 bits, and the window would clip or flatten its picture."""


class TrainingDiverged(ThreatscopeError):
    """The loss or the weights stopped being numbers."""


def without_credentials(text: str) -> str:
    """Return `text` with the user and the password taken out of any address in it."""
    return re.sub(r"://[^/\s]+@", "://", text)


def refuse_newer(path: object, stored_format: object, known: int) -> None:
    """Raise an error if the format number `found` in the file at `path` is newer than the `known` one."""
    if isinstance(stored_format, int) and stored_format > known:
        raise ThreatscopeError(
            f"{path} has format {stored_format}, but this version reads up to {known}. Upgrade threatscope."
        )


def format_list(names: Iterable[object], most: int = 12) -> str:
    """Join names with commas for a message. Beyond the first `most` they are counted, and no names give `none`."""
    shown = [str(name) for name in names]
    text = ", ".join(shown[:most])
    if len(shown) > most:
        text += f" and {len(shown) - most} more"
    return text or "none"
