"""Receives images, raw or in a form, within limits of size, time and memory.

An upload that is still arriving has no place in a queue, and is charged for the bytes that it has sent, not for those
that it announced. So a stalled one costs the others next to nothing.
"""

import asyncio
import io
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from threatscope.serving.http.forms import read_form_files
from threatscope.serving.http.limits import MIB, busy_error

UPLOAD_SECONDS = 60.0
STALL_SECONDS = 1.0  # An upload that has not grown by PROGRESS_BYTES in this time is stalled.
PROGRESS_BYTES = 64 << 10
CONNECTION_BYTES = MIB  # Charged for an arriving upload's buffers. It also bounds how many there can be.
CLIENT_GONE = 499  # nginx's status for it. Only the metrics see it.


@dataclass(eq=False)
class Upload:
    """One image of a request. Worker threads read it, and only the event loop changes it."""

    name: str
    content: bytes = b""
    is_closed: bool = False  # Its request has ended, so any work on it is for no one.
    charged_bytes: int = 0  # What it counts for against the memory for all uploads.


@dataclass
class _Progress:
    """An arriving upload's deadline, and the time and the size at which it last grew by `PROGRESS_BYTES`."""

    deadline: asyncio.Timeout
    progress_time: float
    progress_bytes: int = 0


class Uploads:
    """Receives uploads of up to `largest_bytes`, and keeps all of them together within `capacity` bytes.

    Only the event loop may use it.
    """

    def __init__(self, largest_bytes: int, capacity: int) -> None:
        self.largest_bytes = largest_bytes
        self.capacity = capacity
        self.held_bytes = 0
        self.arriving: dict[Upload, _Progress] = {}

    @asynccontextmanager
    async def receive(self, request: Request, default_name: str, most: int = 1) -> AsyncIterator[list[Upload]]:
        """Read the request's images, from one to `most`, and yield them. Raises a 400, 408, 413 or 429 to refuse.

        Their content is freed at the end of the block, even if a queue still refers to one.
        """
        body = Upload(default_name)
        uploads = [body]
        try:
            body.content = await self._read_body(request, body)
            content_type = request.headers.get("content-type", "")
            if content_type.lower().startswith("multipart/"):
                uploads = [Upload(*file) for file in read_form_files(body.content, content_type, most)]
                self._close(body)
            for upload in uploads:
                self._charge(upload, len(upload.content))
            yield uploads
        finally:
            for upload in uploads:
                self._close(upload)

    def has_room(self) -> bool:
        """Return whether an upload of one mebibyte would be taken."""
        stalled_bytes = sum(upload.charged_bytes for upload in self._find_stalled())
        return self.held_bytes - stalled_bytes + 2 * (CONNECTION_BYTES + MIB) <= self.capacity

    async def _read_body(self, request: Request, upload: Upload) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(UPLOAD_SECONDS) as deadline:
                self.arriving[upload] = _Progress(deadline, time.monotonic())
                self._grow(upload, 0)
                with io.BytesIO() as body:
                    async for chunk in request.stream():
                        self._grow(upload, body.tell() + len(chunk))
                        body.write(chunk)
                    return body.getvalue()
        except TimeoutError:
            why = "stalled while the server was busy" if upload.is_closed else f"took over {UPLOAD_SECONDS:.0f} s"
            raise HTTPException(408, f"the upload {why}", {"Connection": "close"}) from None
        except ClientDisconnect:
            raise HTTPException(CLIENT_GONE, "the client has gone") from None
        finally:
            self.arriving.pop(upload, None)

    def _check_size(self, size: int) -> None:
        if size > self.largest_bytes:
            raise HTTPException(413, f"the upload is over the limit of {self.largest_bytes // MIB} MiB")

    def _grow(self, upload: Upload, size: int) -> None:
        """Charge an arriving upload for `size` bytes. To make room, drop stalled uploads, or else raise a 429."""
        if upload.is_closed:  # It was evicted just as this chunk came.
            raise TimeoutError
        self._check_size(size)
        progress = self.arriving[upload]
        if size >= progress.progress_bytes + PROGRESS_BYTES:
            progress.progress_bytes = size
            progress.progress_time = time.monotonic()
        self._charge(upload, CONNECTION_BYTES + size)
        if self._fits(upload):
            return
        for stalled in self._find_stalled():
            if stalled is not upload:
                self._evict(stalled)
            if self._fits(upload):
                return
        raise busy_error("the server has no room for this upload")

    def _fits(self, upload: Upload) -> bool:
        """Return whether the upload leaves as much room free as it takes. So large uploads are refused first."""
        return self.held_bytes + upload.charged_bytes <= self.capacity

    def _find_stalled(self) -> list[Upload]:
        """Return the arriving uploads that have stalled, oldest first."""
        since = time.monotonic() - STALL_SECONDS
        return [upload for upload, progress in self.arriving.items() if progress.progress_time < since]

    def _evict(self, upload: Upload) -> None:
        """Free a stalled upload's memory, and make its request time out at once."""
        deadline = self.arriving.pop(upload).deadline
        self._close(upload)
        if not deadline.expired():
            deadline.reschedule(asyncio.get_running_loop().time())

    def _close(self, upload: Upload) -> None:
        upload.is_closed = True
        upload.content = b""
        self._charge(upload, 0)

    def _charge(self, upload: Upload, size: int) -> None:
        """Count `size` bytes for the upload, in place of what was counted before."""
        self.held_bytes += size - upload.charged_bytes
        upload.charged_bytes = size
