"""Takes one image from a request, raw or multipart, within limits of size and time."""

import asyncio
from collections.abc import AsyncGenerator

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

UPLOAD_SECONDS = 60


async def upload(request: Request, most_bytes: int) -> tuple[bytes, str | None]:
    """The file's content, and its name if it came with one."""
    too_large = HTTPException(413, f"the upload is over the limit of {most_bytes >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large

    async def chunks() -> AsyncGenerator[bytes, None]:
        size = 0
        async for chunk in request.stream():
            if (size := size + len(chunk)) > most_bytes:
                raise too_large
            yield chunk

    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return b"".join([chunk async for chunk in chunks()]), None
            parser = MultiPartParser(request.headers, chunks())
            parser.spool_max_size = most_bytes  # Pixels never reach the disk.
            files = [part for _, part in (await parser.parse()).multi_items() if isinstance(part, UploadFile)]
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the upload did not arrive within {UPLOAD_SECONDS} s") from None
    except (MultiPartException, ValueError, LookupError):
        raise HTTPException(400, "the body is not valid multipart/form-data") from None
    # One answer for several images would pass for a decision on all.
    if len(files) != 1:
        raise HTTPException(400, f"the form has {len(files)} files; send one image a request")
    return await files[0].read(), files[0].filename
