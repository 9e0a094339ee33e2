import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.core.errors import ImageError
from threatscope.core.parallel import MAX_CHUNK_BYTES, MAX_CHUNK_ITEMS, map_in_threads, split_into_chunks


@given(st.lists(st.sampled_from([0, 1, MAX_CHUNK_BYTES // 3]), max_size=150), st.integers(0, 4))
def test_chunks_are_bounded_and_keep_every_item_in_order(sizes, threads):
    chunks = list(split_into_chunks(sizes, lambda size: size, threads))
    assert [size for chunk in chunks for size in chunk] == sizes
    assert all(0 < len(chunk) <= MAX_CHUNK_ITEMS and sum(chunk[:-1]) < MAX_CHUNK_BYTES for chunk in chunks)


def test_what_was_read_before_a_damaged_frame_still_comes_out():
    def frames():
        yield from range(20)
        raise ImageError("cut short")

    outputs = []
    with pytest.raises(ImageError):
        outputs.extend(map_in_threads(abs, frames(), threads=2))
    assert outputs == list(range(20))
