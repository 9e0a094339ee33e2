"""Tells a file that was overwritten from one that its writer is still extending or filling in."""

import os
import zlib
from typing import NamedTuple

from threatscope.io.file_types import HEAD_BYTES

BLOCK_BYTES = 64 << 10


class Block(NamedTuple):
    offset: int
    length: int
    checksum: int


def fingerprint(descriptor: int, size: int, most_blocks: int) -> list[Block]:
    """Checksums of all of a file, or of `most_blocks` evenly spread blocks if it has more.

    The header is left out, because writers go back to complete it. So are the zeros at both ends of a block, which
    may be room that the writer has yet to fill.
    """
    blocks = []
    for offset in range(min(HEAD_BYTES, size // 2), size, max(BLOCK_BYTES, size // most_blocks)):
        content = os.pread(descriptor, BLOCK_BYTES, offset)
        if written := content.strip(b"\0"):
            leading_zeros = content.index(written[0])
            blocks.append(Block(offset + leading_zeros, len(written), zlib.crc32(written)))
    return blocks


def still_holds(descriptor: int, blocks: list[Block]) -> bool:
    return all(zlib.crc32(os.pread(descriptor, block.length, block.offset)) == block.checksum for block in blocks)
