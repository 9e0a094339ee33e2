import pytest

from threatscope.core.errors import without_credentials


@pytest.mark.parametrize("credentials", ["", "user@", "user:secret@", "user:se@cret@", "me@example.org:secret@"])
def test_no_part_of_a_password_stays_in_an_address(credentials):
    assert without_credentials(f"at http://{credentials}host:5000/gema@champion") == "at http://host:5000/gema@champion"
