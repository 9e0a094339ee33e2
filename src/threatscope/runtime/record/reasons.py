"""The reason that someone gives for a promotion or a rollback."""

from threatscope.core.errors import UsageError

MAX_REASON_CHARACTERS = 2000


def reason_for_the_record(reason: str | None) -> str | None:
    """Return a reason as the record can hold it. Raise UsageError if it is too long."""
    if not reason:
        return reason
    if len(reason) > MAX_REASON_CHARACTERS:
        raise UsageError(f"The reason is too long for the record. Shorten it to {MAX_REASON_CHARACTERS:,} characters.")
    return reason.encode(errors="replace").decode()  # A terminal may send bytes that are not UTF-8.
