"""Reads and writes video, a frame at a time."""

import errno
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
MISSING_SECONDS = 0.5  # A video may end this much before the length that its file states.
_DEFAULT_FRAMES_PER_SECOND = 25
_TICK_SECONDS = Fraction(1, 1000)  # The resolution of the times in a video that we write.


class Frame(NamedTuple):
    """One frame of a video, and the time for which it is shown."""

    start: float  # Seconds from the first frame.
    end: float
    rgb: Pixels  # As a player shows it: upright, and with square pixels.


def read_frames(file: BinaryIO) -> Iterator[Frame]:
    """Yield every frame that can be read, in order. Then raise `ImageError` if the file is damaged or cut short.

    FFmpeg by itself passes over both, and the frames that it loses could show a threat.
    """
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    with av.logging.Capture() as log:
        try:
            with _open_container(file) as container:
                packets_end = yield from _decode_container(container)
                format_name = container.format.name
            # Matroska's reader skips to the next undamaged block, and only logs an error.
            reader_errors = [message.strip() for _, name, message in log if name == format_name]
            if reader_errors:
                raise ImageError(f"the video is damaged ({reader_errors[0]})")
            if file.seekable():
                check_end(file, format_name, packets_end)
        except (av.FFmpegError, OSError) as error:
            raise ImageError(f"the video is damaged, or not in a format that can be read ({error.strerror})") from None


def _open_container(file: BinaryIO) -> Any:
    try:
        return av.open(file, "r", options={"format_whitelist": _CONTAINERS})
    except av.FFmpegError as error:
        if error.errno == errno.EINVAL:  # FFmpeg knows the format, but it is not on the list.
            raise ImageError("the video is of an unsupported kind; save it as MP4 or Matroska") from None
        raise


class _Clock:
    """Gives a stream's frames times that start at 0 and never go back, whatever the file's own times do."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.origin: float | None = None  # The file's time at our second 0.
        self.start = 0.0  # The latest frame's start and end, in seconds.
        self.end = 0.0
        self.longest_frame_seconds = 0.0

    def advance(self, frame: Any) -> None:
        """Move `start` and `end` on to the next frame."""
        previous_start = self.start
        if frame.time is None:
            self.start = self.end
        else:
            # This is the first frame, or the first after a recorder's clock went back.
            if self.origin is None or frame.time - self.origin < self.start - MISSING_SECONDS:
                self.origin = frame.time - self.end
            self.start = max(self.start, frame.time - self.origin)
        stated_seconds = (frame.duration or 0) * self._stream.time_base
        self.end = self.start + float(stated_seconds or 1 / (self._stream.guessed_rate or _DEFAULT_FRAMES_PER_SECOND))
        gap_seconds = min(self.start - previous_start, MISSING_SECONDS)
        self.longest_frame_seconds = max(self.longest_frame_seconds, self.end - self.start, gap_seconds)


def _decode_container(container: Any) -> Generator[Frame, None, int]:
    """Yield the frames, and return the offset in the file at which the last packet ends."""
    stream = _only_stream(container)
    stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}
    clock = _Clock(stream)
    packets_end = 0
    packets_end_seconds = 0.0  # The file's time at the end of the packets of all streams.
    discarded_frames = 0  # A trimmed file counts frames that it never shows.
    damage = None
    display_matrix = np.eye(2)
    for packet in container.demux():
        packets_end = max(packets_end, (packet.pos or 0) + packet.size)
        if packet.pts is not None:
            end_seconds = float((packet.pts + (packet.duration or 0)) * packet.time_base)
            packets_end_seconds = max(packets_end_seconds, end_seconds)
        if packet.stream is not stream:
            continue
        if packet.is_discard:
            discarded_frames += 1
        frames, is_damaged = _decode_packet(packet)
        if is_damaged and not damage:
            damage = f"the video is damaged after {clock.end:.1f} s"
        for frame in frames:
            clock.advance(frame)
            # `frame.side_data` would tie the frame into a reference cycle, and so keep it in memory.
            stated_matrix = SideDataContainer(frame).get("DISPLAYMATRIX")
            if stated_matrix is not None:
                display_matrix = np.frombuffer(bytes(stated_matrix), np.int32).reshape(3, 3)[:2, :2].astype(float)
            yield Frame(clock.start, clock.end, _to_displayed_rgb(frame, display_matrix, stream.sample_aspect_ratio))
    if damage:
        raise ImageError(damage)
    _check_length(container, stream, clock, packets_end_seconds, discarded_frames)
    return packets_end


def _decode_packet(packet: Any) -> tuple[list[Any], bool]:
    """Return the packet's frames, and whether it or any of them is damaged."""
    try:
        frames = packet.decode()
    except av.InvalidDataError:
        return [], True
    return frames, packet.is_corrupt or any(frame.is_corrupt for frame in frames)


def _check_length(
    container: Any, stream: Any, clock: _Clock, packets_end_seconds: float, discarded_frames: int
) -> None:
    """Raise `ImageError` if the frames end before the length that the file states, for itself or for the stream."""
    if not clock.end:
        raise ImageError("the video ends after 0.0 s")
    # Sound may outlast the picture, so the file's length allows only a rough check.
    file_seconds = (container.duration or 0) / av.time_base
    if stream.average_rate:
        file_seconds = max(file_seconds, float((stream.frames - discarded_frames) / stream.average_rate))
    if max(packets_end_seconds, clock.end) < file_seconds - MISSING_SECONDS:
        raise _too_short_error(clock.end, file_seconds)
    stream_seconds = _declared_seconds(container, stream)
    frames_end_seconds = clock.end + max(clock.origin or 0, 0)
    if frames_end_seconds < stream_seconds - 1.5 * clock.longest_frame_seconds:
        raise _too_short_error(clock.end, stream_seconds)


def _too_short_error(seconds: float, declared_seconds: float) -> ImageError:
    return ImageError(f"the video ends after {seconds:.1f} s, but should last {declared_seconds:.1f} s")


def _only_stream(container: Any) -> Any:
    """Return the file's video stream. A file with several is refused, because only one would be scanned."""
    cover = av.stream.Disposition.attached_pic
    streams = [stream for stream in container.streams.video if not stream.disposition & cover]
    if len(streams) != 1:
        raise ImageError(f"the file has {len(streams)} video streams; save each as a video of its own")
    return streams[0]


def _declared_seconds(container: Any, stream: Any) -> float:
    """Return the length that the file states for the video stream itself, or 0 if it states none."""
    if container.format.name == "avi":
        return float(stream.frames * stream.time_base)
    if "mp4" in container.format.name:
        return float((stream.duration or 0) * stream.time_base)
    # Only a tag without a language is renewed when FFmpeg trims a Matroska file.
    if clock := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
    return 0.0


def _to_displayed_rgb(frame: Any, matrix: NDArray[np.float64], pixel_aspect: Fraction | None) -> Pixels:
    """Return the frame as a player shows it, RGB (H, W, 3): scaled to square pixels, then rotated and mirrored.

    The (2, 2) display `matrix` takes a stored (x, y) to (x, y) @ `matrix`.
    """
    width = max(1, round(frame.width * (pixel_aspect or 1)))
    check_size(width, frame.height)
    rgb = frame.to_ndarray(format="rgb24")
    if width != frame.width:
        interpolation = cv2.INTER_CUBIC if width > frame.width else cv2.INTER_AREA
        rgb = cv2.resize(rgb, (width, frame.height), interpolation=interpolation)
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        rgb = rgb.swapaxes(0, 1)
        matrix = matrix[::-1]
    row_step = -1 if matrix[1, 1] < 0 else 1
    column_step = -1 if matrix[0, 0] < 0 else 1
    return np.ascontiguousarray(rgb[::row_step, ::column_step])


class VideoWriter:
    """Writes H.264 in MP4 from pixels alone, so no sound, metadata or subtitle of the original comes along."""

    def __init__(self, file: BinaryIO) -> None:
        self._container = av.open(file, "w", format="mp4")
        self._stream: Any = None
        self._tick = -1

    def write(self, frame: Frame) -> None:
        """Add a frame at its own start time. The first frame sets the video's size and nominal rate."""
        height, width = frame.rgb.shape[:2]
        rgb = np.pad(frame.rgb, [(0, height % 2), (0, width % 2), (0, 0)], "edge")  # H.264 needs even sides.
        if self._stream is None:
            rate = Fraction(1 / (frame.end - frame.start)).limit_denominator(1001)
            self._stream = self._container.add_stream("h264", rate, {"crf": "18", "preset": "veryfast"})
            self._stream.height, self._stream.width = rgb.shape[:2]
            self._stream.codec_context.time_base = _TICK_SECONDS
        picture = av.VideoFrame.from_ndarray(rgb, format="rgb24")
        self._tick = max(self._tick + 1, round(frame.start / _TICK_SECONDS))
        picture.pts = self._tick
        picture.time_base = _TICK_SECONDS
        self._container.mux(self._stream.encode(picture))

    def close(self) -> None:
        """Write the frames that the encoder still holds, and complete the file."""
        if self._stream is not None:
            self._container.mux(self._stream.encode())
        self._container.close()
