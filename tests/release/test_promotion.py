"""The rules of promotion, which are handed a verdict and run no model."""

import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.release.promotion import require_name_if_withdrawn
from threatscope.release.registry.names import Reference, Version

from chains import chain

SHA256 = "c0ffee12" * 8
CANDIDATE = Version("m", 2, {"bundle_sha256": SHA256})


def record_with_withdrawal():
    entries = chain("promote a", "promote b", "rollback a")
    entries[1] = entries[1].model_copy(update={"bundle_sha256": SHA256})
    return entries


@pytest.mark.parametrize("name", ["m", "m@challenger", "m@c0ffee1", "m@deadbeef"])
def test_a_withdrawn_version_does_not_come_back_by_an_alias(name):
    with pytest.raises(ThreatscopeError, match="m/2 was withdrawn from service"):
        require_name_if_withdrawn(Reference.parse(name), CANDIDATE, record_with_withdrawal())
    require_name_if_withdrawn(Reference.parse(name), CANDIDATE, record_with_withdrawal()[:2])


@pytest.mark.parametrize("name", ["m/2", "m@c0ffee12", f"m@{SHA256}"])
def test_a_withdrawn_version_may_be_named_by_its_number_or_its_hash(name):
    assert require_name_if_withdrawn(Reference.parse(name), CANDIDATE, record_with_withdrawal()) is None
