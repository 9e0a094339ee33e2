"""Checks that a video's file is not cut short, and that no other video or picture follows it.

FFmpeg stops in silence where it does not understand the bytes, so neither would be noticed otherwise.
"""

import os
import re
import struct
from typing import BinaryIO

from threatscope.core.errors import ImageError
from threatscope.io.embedded_images import holds_picture

MOST_TRAILER_BYTES = 64 << 20
_ZERO_RUN = bytes(256)
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_DATA_HEADER_BYTES = 50
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
# How MP4, Matroska, AVI, ASF and FLV files begin. Each pattern is too long to be met by chance.
_FILE_STARTS = (
    rb"\0\0\0.ftyp|moov\0\0\0.mvhd|\x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86]|RIFF.{4}AVI "
    rb"|\x30\x26\xb2\x75\x8e\x66\xcf\x11|FLV\x01.\0\0\0\x09"
)
# These formats repeat their signature all through a file, so it says nothing in a file of the same format.
_STREAM_STARTS = {"mpeg": rb"\0\0\x01\xba.{8,17}\0\0\x01[\xbb\xe0]", "mpegts": rb"G\x40\0[\x10-\x1f]\0\0\xb0"}


def check_end(file: BinaryIO, format_name: str, packets_end: int) -> None:
    """Raise `ImageError` if the file's end is lost, or if the file goes on with other pictures.

    `format_name` is FFmpeg's, and `packets_end` is the offset in bytes up to which FFmpeg has read packets.
    """
    size = file.seek(0, os.SEEK_END)
    end, is_stated = _container_end(file, format_name, size)
    trailer = _read_at(file, min(size, max(end, packets_end)), MOST_TRAILER_BYTES + 1)
    if len(trailer) > MOST_TRAILER_BYTES:
        raise ImageError(f"over {MOST_TRAILER_BYTES >> 20} MiB at the end of the file are not part of the video")
    if not is_stated and trailer.endswith(_ZERO_RUN):
        raise _zero_tail_error()
    starts = [_FILE_STARTS, *(start for name, start in _STREAM_STARTS.items() if name != format_name)]
    if holds_picture(trailer) or re.search(b"|".join(starts), trailer, re.DOTALL):
        raise ImageError("another video or a picture follows the video's end; save each as a file of its own")


def _cut_short_error() -> ImageError:
    return ImageError("the video is damaged (its end is missing)")


def _zero_tail_error() -> ImageError:
    return ImageError("the video is damaged (its data ends in zeros, as when a copy is interrupted)")


def _read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _container_end(file: BinaryIO, format_name: str, size: int) -> tuple[int, bool]:
    """Return the offset up to which the bytes are known to be the container's, and whether it states that end."""
    if "mp4" in format_name:
        return _mp4_end(file, size)
    if format_name == "asf":
        return _asf_end(file, size)
    head = _read_at(file, 0, 256)
    end = 0
    if format_name == "avi":
        end = 8 + int.from_bytes(head[4:8], "little")
    elif "matroska" in format_name:
        end = _matroska_end(head)
    # A live recording leaves the least or the greatest number in place of its length.
    return (end, True) if len(head) <= end <= size else (0, False)


def _matroska_end(head: bytes) -> int:
    """Return the offset at which the file's segment ends, or 0 if its length is not in the first bytes, `head`."""
    after_id = head.partition(_MATROSKA_SEGMENT)[2]
    if not after_id:
        return 0
    length_bytes = 9 - after_id[0].bit_length()  # The first set bit tells how many bytes the length has.
    length = int.from_bytes(after_id[:length_bytes]) % (1 << 7 * length_bytes)
    return len(head) - len(after_id) + length_bytes + length


def _mp4_end(file: BinaryIO, size: int) -> tuple[int, bool]:
    """Return what `_container_end` does for MP4, by walking the top-level boxes.

    A fragmented file states no end, unless the index of its fragments (`mfra`) closes it.
    """
    position = 0
    seen: set[bytes] = set()
    awaits_data = False
    while position + 8 <= size:
        header = _read_at(file, position, 16)
        length, name = struct.unpack_from(">I4s", header)
        if length == 1:  # A length of 64 bits follows.
            length = int.from_bytes(header[8:])
        elif length == 0:  # The box runs to the end of the file.
            length = size - position
        starts_another = name in seen and name in (b"ftyp", b"moov")
        if starts_another or length < 8 or not re.fullmatch(rb"[ -~]{4}", name):
            break
        if position + length > size:
            if name in (b"moof", b"mdat", b"styp", b"sidx"):
                raise _cut_short_error()
            break
        if name in (b"moof", b"mdat"):
            awaits_data = name == b"moof"
        seen.add(name)
        position += length
    is_open = b"moof" in seen and b"mfra" not in seen
    # A box's length starts with a zero byte, which a trailer of text does not.
    if awaits_data or (is_open and _read_at(file, position, 1) == b"\0"):
        raise _cut_short_error()
    return position, not is_open


def _asf_end(file: BinaryIO, size: int) -> tuple[int, bool]:
    """Return what `_container_end` does for ASF, which is the container of WMV.

    ASF has a header, packets of one size, and an index. Neither a packet nor the index starts with zeros.
    """
    header_end = min(size, int.from_bytes(_read_at(file, 16, 8), "little"))
    properties = _read_at(file, 0, min(header_end, MOST_TRAILER_BYTES)).partition(_ASF_PROPERTIES)[2]
    if len(properties) < 80:
        return 0, False
    stated_size, flags, packet_bytes = struct.unpack_from("<24xQ40xII", properties)
    data_end = header_end + int.from_bytes(_read_at(file, header_end + 16, 8), "little")
    first_packet = header_end + _ASF_DATA_HEADER_BYTES
    is_live = flags & 1 or data_end <= first_packet
    if is_live:  # A live recording states no sizes.
        stated_size = 0
        data_end = size
    if max(stated_size, data_end) > size:
        raise _cut_short_error()
    has_index = stated_size > data_end  # The index starts at `data_end`.
    starts = range(first_packet, data_end + 1 if has_index else data_end, max(packet_bytes, 16))
    if any(_read_at(file, start, 16) == bytes(16) for start in starts):
        raise _zero_tail_error()
    return stated_size, True
