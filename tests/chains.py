"""Builds small records for tests, without a store."""

from threatscope.runtime.record.entries import Entry


def chain(*steps, start=()):
    """Return `start` with an entry for each step. A step is an action and a letter for its bundle, as `promote a`."""
    entries = list(start)
    for step in steps:
        action, bundle = step.split()
        entry = Entry(model="m", action=action, version=ord(bundle), bundle_sha256=bundle, who="test")
        entries.append(entry.chained_after(entries))
    return entries
