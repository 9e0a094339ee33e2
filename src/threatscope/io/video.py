"""Reads and writes video, a frame at a time."""

import logging
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np

from threatscope.errors import ImageError
from threatscope.io.images import Pixels

# Containers only. A playlist under a video's name would have FFmpeg open other files and addresses.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,asf,flv"
logging.getLogger("libav").addHandler(logging.NullHandler())  # What matters becomes an error of ours.
MISSING_SECONDS = 0.5
_TICKS = Fraction(1, 1000)


class Frame(NamedTuple):
    start: float  # Seconds from the first frame.
    end: float
    rgb: Pixels  # Upright.


def frames(file: BinaryIO) -> Iterator[Frame]:
    """Gives all that can be read, and then raises if the file is damaged or cut short: FFmpeg passes over both."""
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as log, av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as container:
            yield from _frames(container)
            # Matroska's reader skips to the next sound block, and only logs it.
            if said := [message.strip() for _, name, message in log if name == container.format.name]:
                raise ImageError(f"the video is damaged ({said[0]})")
    except (av.FFmpegError, OSError) as error:
        raise ImageError(f"the video is damaged, or not in a format that can be read ({error.strerror})") from None


def _frames(container: Any) -> Iterator[Frame]:
    streams = [own for own in container.streams.video if not own.disposition & av.stream.Disposition.attached_pic]
    if len(streams) != 1:
        raise ImageError(f"the file has {len(streams)} video streams; save each as a video of its own")
    (stream,), origin, start, end, reached, discarded = streams, None, 0.0, 0.0, 0.0, 0
    damage = None
    stream.codec_context.options = {"err_detect": "explode"}
    for packet in container.demux():
        if packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        discarded += packet.is_discard  # A trimmed file counts frames that it never shows.
        try:
            decoded, sound = packet.decode(), not packet.is_corrupt
        except av.InvalidDataError:
            decoded, sound = [], False
        damage = damage or (None if sound else f"the video is damaged after {end:.1f} s")
        for frame in decoded:
            if frame.time is not None and (origin is None or frame.time - origin < start - MISSING_SECONDS):
                origin = frame.time - end  # The first frame, or the first after a recorder's clock went back.
            start = end if frame.time is None else max(start, frame.time - origin)
            end = start + float((frame.duration or 0) * stream.time_base or 1 / (stream.guessed_rate or 25))
            yield Frame(start, end, np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
    if damage:
        raise ImageError(damage)
    by_count = float((stream.frames - discarded) / (stream.average_rate or 1e9))
    if (
        not end
        or max(reached, end) < (declared := max((container.duration or 0) / av.time_base, by_count)) - MISSING_SECONDS
    ):
        raise ImageError(f"the video ends after {end:.1f} s" + (f", but should last {declared:.1f} s" if end else ""))


class VideoWriter:
    """H.264 in MP4, from pixels alone: no sound, metadata, cover picture or subtitle of the original."""

    def __init__(self, file: BinaryIO) -> None:
        self._container = av.open(file, "w", format="mp4")
        self._stream: Any = None
        self._tick = -1

    def write(self, frame: Frame) -> None:
        rgb = np.pad(frame.rgb, [(0, side % 2) for side in frame.rgb.shape[:2]] + [(0, 0)], "edge")
        if self._stream is None:
            rate = Fraction(1 / (frame.end - frame.start)).limit_denominator(1001)
            self._stream = self._container.add_stream("h264", rate, {"crf": "18", "preset": "veryfast"})
            self._stream.height, self._stream.width = rgb.shape[:2]
            self._stream.codec_context.time_base = _TICKS
        picture = av.VideoFrame.from_ndarray(rgb, format="rgb24")
        self._tick = max(self._tick + 1, round(frame.start / _TICKS))
        picture.pts, picture.time_base = self._tick, _TICKS
        self._container.mux(self._stream.encode(picture))

    def close(self) -> None:
        if self._stream is not None:
            self._container.mux(self._stream.encode())
        self._container.close()
