"""The file server's two routes, as an ASGI application. All that blocks runs on its own threads."""

import asyncio
import errno
import hashlib
import re
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from rayfleet.errors import FleetError, InvalidInput, NoRoom, NotFound, Unauthorized, Unavailable
from rayfleet.storage.files import private_folder
from rayfleet.storage.folder_objects import FolderObjects
from rayfleet.storage.objects import Objects
from rayfleet_actors.head.artifacts.layout import object_name
from rayfleet_actors.head.artifacts.serving.connections import let_in, visitor_of
from rayfleet_actors.head.artifacts.serving.signing import Signer

_MOST_CHUNK_BYTES = 2 * 2**20
_LEAST_CHUNK_BYTES = 64 * 2**10
_ALL_CHUNKS_BYTES = 64 * 2**20  # shared among the requests that are open
_THREADS = 8
_DRAFT_PREFIX = "incoming-"
_RANGE = re.compile(r"bytes=([0-9]{1,19})-([0-9]{0,19})")
_STATUSES = {Unauthorized: 403, NotFound: 404, InvalidInput: 400, NoRoom: 507, Unavailable: 503}
_STORAGE_REFUSED = 424
_Result = TypeVar("_Result")


class _BrokenOff(Exception):
    """The exchange cannot be finished, and its connection is to be dropped."""


class FilesApp:
    def __init__(
        self, objects: Objects, drafts: Path, check_room: Callable[[int], None], signer: Signer
    ) -> None:
        self._objects = objects
        self._drafts = drafts
        self._check_room = check_room
        self._signer = signer
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="files")
        self._open_requests: set[int] = set()
        for abandoned in drafts.glob(f"{_DRAFT_PREFIX}*"):
            abandoned.unlink(missing_ok=True)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self._open_requests.add(id(scope))
        try:
            digest, size = self._signer.check(scope["method"], scope["path"], scope["query_string"])
            visitor = visitor_of(scope)
            let_in(scope, visitor and visitor.address)  # a signed URL does not say whose it is
            if scope["method"] == "PUT":
                await self._put(digest, size, headers, receive)
                await Response(status_code=204)(scope, receive, send)
            else:
                await self._get(digest, headers, receive, send)
        except FleetError as error:
            await _refusal(error)(scope, receive, send)
        except (_BrokenOff, asyncio.CancelledError):
            pass  # the server closes a connection whose answer is not whole
        finally:
            self._open_requests.discard(id(scope))

    def _chunk_bytes(self) -> int:
        """Say how much a request may hold, so that a fleet's nodes can all fetch at once."""
        share = _ALL_CHUNKS_BYTES // len(self._open_requests)
        return max(_LEAST_CHUNK_BYTES, min(share, _MOST_CHUNK_BYTES))

    async def _put(self, digest: str, size: int, headers: Headers, receive: Receive) -> None:
        if headers.get("content-length") != str(size):
            raise InvalidInput(f"This URL is for a body of {size} bytes.")
        await self._blocking(self._check_room, size)
        try:
            draft = await self._blocking(_Draft, self._drafts)
            try:
                async for chunk in _chunks(receive, self._chunk_bytes):
                    await self._blocking(draft.add, chunk)
                await self._blocking(self._store, draft, digest)
            finally:
                await self._blocking(draft.discard)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise NoRoom("The head's disk is full. Make room with `rayfleet rm`.") from None
            raise Unavailable(f"The head cannot write to its disk: {error.strerror}.") from None

    def _store(self, draft: "_Draft", digest: str) -> None:
        if draft.finish() != digest:
            raise InvalidInput("The upload does not match its SHA-256; send it again.")
        if isinstance(self._objects, FolderObjects):
            self._objects.move_in(object_name(digest), draft.path)
        else:
            self._objects.write(object_name(digest), draft.path)

    async def _get(self, digest: str, headers: Headers, receive: Receive, send: Send) -> None:
        size = await self._blocking(self._objects.size, object_name(digest))
        if size is None:
            raise NotFound(f"The object {digest} is no longer stored.")
        answer = {"content-type": "application/octet-stream", "x-content-type-options": "nosniff"}
        span = _span(headers.get("range", ""), size)
        start, end = span or (0, size)
        if span:
            answer["content-range"] = f"bytes {start}-{end - 1}/{size}"
        answer["content-length"] = str(end - start)
        chunk = await self._read(digest, start, end)  # first, so that a failure still has its own status
        await send(
            {"type": "http.response.start", "status": 206 if span else 200, "headers": Headers(answer).raw}
        )
        hang_up = asyncio.ensure_future(_until_disconnected(receive))
        try:
            while (start := start + len(chunk)) < end and not hang_up.done():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                chunk = await self._read(digest, start, end)
        except FleetError:
            raise _BrokenOff from None
        finally:
            hang_up.cancel()
        await send({"type": "http.response.body", "body": chunk})

    async def _read(self, digest: str, start: int, end: int) -> bytes:
        size = min(end - start, self._chunk_bytes())
        chunk = await self._blocking(self._objects.read, object_name(digest), start, size) if size else b""
        if len(chunk) != size:
            raise Unavailable(f"The object {digest} was cut short while it was read.")
        return chunk

    async def _blocking(self, call: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.wrap_future(self._threads.submit(call, *arguments))


class _Draft:
    """A file that an upload is written to, and the digest of what it has."""

    def __init__(self, folder: Path) -> None:
        descriptor, name = tempfile.mkstemp(dir=private_folder(folder), prefix=_DRAFT_PREFIX)
        self.path = Path(name)
        self._file = open(descriptor, "wb")  # noqa: SIM115
        self._content = hashlib.sha256()

    def add(self, parts: list[bytes]) -> None:
        data = b"".join(parts)
        self._content.update(data)
        self._file.write(data)

    def finish(self) -> str:
        self._file.close()
        return self._content.hexdigest()

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        with suppress(OSError):
            self._file.close()


async def _chunks(receive: Receive, chunk_bytes: Callable[[], int]) -> AsyncIterator[list[bytes]]:
    """Gather a request's body into chunks that are worth a thread's while."""
    parts: list[bytes] = []
    held = 0
    has_more = True
    while has_more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise _BrokenOff
        has_more = message.get("more_body", False)
        parts.append(message["body"])
        held += len(message["body"])
        if held >= chunk_bytes() or not has_more:
            yield parts
            parts = []
            held = 0


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _span(header: str, size: int) -> tuple[int, int] | None:
    """Read a Range header. One of another form is ignored, as HTTP allows."""
    asked = _RANGE.fullmatch(header)
    if asked is None:
        return None
    start = int(asked[1])
    end = min(int(asked[2]) + 1, size) if asked[2] else size
    if start >= end:
        raise InvalidInput(f"The range {header} is not within the object's {size} bytes.")
    return start, end


def _refusal(error: FleetError) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), _STORAGE_REFUSED)
    # Any other sender has the rest of its body read and dropped, so that it gets to see the answer.
    headers = {"connection": "close"} if isinstance(error, Unauthorized) else {}
    return PlainTextResponse(str(error).encode(errors="replace"), status, headers)
