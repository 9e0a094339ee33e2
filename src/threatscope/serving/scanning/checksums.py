"""Checksums parts of a file, to tell one that was overwritten from one that is still being written."""

import os
import zlib
from typing import NamedTuple

from threatscope.io.file_types import HEAD_BYTES

BLOCK_BYTES = 64 << 10


class Block(NamedTuple):
    """A range of a file's bytes, and their CRC-32."""

    offset: int
    length: int
    checksum: int


def checksum_blocks(descriptor: int, size: int, most_blocks: int) -> list[Block]:
    """Return checksums of all of an open file, or of `most_blocks` evenly spread blocks if it has more.

    The header is left out, because writers go back to complete it. So are the zeros at both ends of a block, which may
    be room that the writer has yet to fill.
    """
    blocks = []
    for offset in range(min(HEAD_BYTES, size // 2), size, max(BLOCK_BYTES, size // most_blocks)):
        content = os.pread(descriptor, BLOCK_BYTES, offset)
        if written := content.strip(b"\0"):
            leading_zeros = content.index(written[0])
            blocks.append(Block(offset + leading_zeros, len(written), zlib.crc32(written)))
    return blocks


def blocks_are_unchanged(descriptor: int, blocks: list[Block]) -> bool:
    """Return whether the open file still holds the bytes that `blocks` were computed from."""
    return all(zlib.crc32(os.pread(descriptor, block.length, block.offset)) == block.checksum for block in blocks)
