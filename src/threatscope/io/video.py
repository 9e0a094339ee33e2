"""Reads and writes video, a frame at a time."""

import logging
import re
from collections.abc import Generator, Iterator
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple

import av
import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from numpy.typing import NDArray

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ImageError
from threatscope.io.limits import MAX_PIXELS, check_size
from threatscope.io.video_truncation import check_end

# Containers only. A playlist under a video's name would have FFmpeg open other files and addresses.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,asf,flv"
logging.getLogger("libav").addHandler(logging.NullHandler())  # What matters becomes an error of ours.
MISSING_SECONDS = 0.5
_TICKS = Fraction(1, 1000)


class Frame(NamedTuple):
    start: float  # Seconds from the first frame.
    end: float
    rgb: Pixels  # As a player shows it: upright, and with square pixels.


def frames(file: BinaryIO) -> Iterator[Frame]:
    """Gives all that can be read, and then raises if the file is damaged or cut short: FFmpeg passes over both."""
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    with av.logging.Capture() as log:
        try:
            with av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as container:
                packets_end = yield from _frames(container)
                format_name = container.format.name
            # Matroska's reader skips to the next sound block, and only logs it.
            if said := [message.strip() for _, name, message in log if name == format_name]:
                raise ImageError(f"the video is damaged ({said[0]})")
            if file.seekable():
                check_end(file, format_name, packets_end)
        except (av.FFmpegError, OSError) as error:
            if any("not on whitelist" in message for _, _, message in log):
                raise ImageError("the video is of an unsupported kind; save it as MP4 or Matroska") from None
            raise ImageError(f"the video is damaged, or not in a format that can be read ({error.strerror})") from None


def _frames(container: Any) -> Generator[Frame, None, int]:
    """Returns the offset in the file at which the last packet ends."""
    stream = _only_stream(container)
    stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}
    origin = None  # The file's time at our second 0.
    start = end = longest_frame = 0.0
    reached = 0.0  # The file's time at the end of the packets of all streams.
    discarded = packets_end = 0
    damage = None
    matrix = np.eye(2)
    for packet in container.demux():
        packets_end = max(packets_end, (packet.pos or 0) + packet.size)
        if packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        discarded += packet.is_discard  # A trimmed file counts frames that it never shows.
        try:
            decoded, is_sound = packet.decode(), not packet.is_corrupt
        except av.InvalidDataError:
            decoded, is_sound = [], False
        if not damage and (not is_sound or any(frame.is_corrupt for frame in decoded)):
            damage = f"the video is damaged after {end:.1f} s"
        for frame in decoded:
            if frame.time is not None and (origin is None or frame.time - origin < start - MISSING_SECONDS):
                origin = frame.time - end  # The first frame, or the first after a recorder's clock went back.
            previous_start = start
            start = end if frame.time is None else max(start, frame.time - origin)
            end = start + float((frame.duration or 0) * stream.time_base or 1 / (stream.guessed_rate or 25))
            longest_frame = max(longest_frame, end - start, min(start - previous_start, MISSING_SECONDS))
            # `frame.side_data` would tie the frame into a reference cycle, and so keep it in memory.
            if (stated := SideDataContainer(frame).get("DISPLAYMATRIX")) is not None:
                matrix = np.frombuffer(bytes(stated), np.int32).reshape(3, 3)[:2, :2].astype(float)
            yield Frame(start, end, _as_shown(frame, matrix, stream.sample_aspect_ratio))
    if damage:
        raise ImageError(damage)
    if not end:
        raise ImageError("the video ends after 0.0 s")
    by_count = float((stream.frames - discarded) / (stream.average_rate or 1e9))
    file_seconds = max((container.duration or 0) / av.time_base, by_count)
    # Sound may outlast the picture, so the file's length allows only a rough check, and the stream's a close one.
    for found, declared, tolerance in (
        (max(reached, end), file_seconds, MISSING_SECONDS),
        (end + max(origin or 0, 0), _declared_seconds(container, stream), 1.5 * longest_frame),
    ):
        if found < declared - tolerance:
            raise ImageError(f"the video ends after {end:.1f} s, but should last {declared:.1f} s")
    return packets_end


def _only_stream(container: Any) -> Any:
    cover = av.stream.Disposition.attached_pic
    streams = [stream for stream in container.streams.video if not stream.disposition & cover]
    if len(streams) != 1:
        raise ImageError(f"the file has {len(streams)} video streams; save each as a video of its own")
    return streams[0]


def _declared_seconds(container: Any, stream: Any) -> float:
    """The length that the file states for the video stream itself, or 0."""
    if container.format.name == "avi":
        return float(stream.frames * stream.time_base)
    if "mp4" in container.format.name:
        return float((stream.duration or 0) * stream.time_base)
    # Only a tag without a language is renewed when FFmpeg trims a Matroska file.
    if clock := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
    return 0.0


def _as_shown(frame: Any, matrix: NDArray[np.float64], pixel_aspect: Fraction | None) -> Pixels:
    """Widen the pixels, then turn and mirror. The display matrix takes a stored (x, y) to (x, y) @ `matrix`."""
    width = max(1, round(frame.width * (pixel_aspect or 1)))
    check_size(width, frame.height)
    rgb = frame.to_ndarray(format="rgb24")
    if width != frame.width:
        interpolation = cv2.INTER_CUBIC if width > frame.width else cv2.INTER_AREA
        rgb = cv2.resize(rgb, (width, frame.height), interpolation=interpolation)
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        rgb, matrix = rgb.swapaxes(0, 1), matrix[::-1]
    return np.ascontiguousarray(rgb[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1])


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
