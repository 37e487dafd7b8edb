"""A replica as the gateway knows it: its connections, and whether it is ready."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable

import httptools

from rayfleet_actors.gateway.wire import Broken, Wire
from rayfleet_actors.protocol.gateway import Endpoint, EndpointStatus
from rayfleet_actors.waiting import happened

_CONNECT_SECONDS = 5
# Less than servers keep an idle connection (gunicorn 2 s, uvicorn 5 s): a POST cannot be sent again.
_REUSE_SECONDS = 1
_PROBE_SECONDS = 5
_PROBE_EVERY = 2
_FAILURES_TO_UNREADY = 2


class Replica:
    def __init__(self, endpoint: Endpoint, on_change: Callable[[], None]) -> None:
        self.endpoint = endpoint
        self.ready = False
        self.listed = True
        self.in_flight = 0
        self._problem: str | None = None
        self._on_change = on_change
        self._idle: deque[tuple[float, Wire]] = deque()
        self._doubted = asyncio.Event()
        self._watcher = asyncio.create_task(self._watch())

    def status(self) -> EndpointStatus:
        return EndpointStatus(self.ready and self.listed, self.in_flight, self._problem)

    async def connection(self) -> Wire:
        """Give a connection, idle or new. After raising Broken, it is not ready until a probe says so."""
        self.close_idle()
        while self._idle:
            wire = self._idle.pop()[1]
            if wire.quiet:
                return wire
            wire.close()
        try:
            return await self._connect()
        except (Broken, TimeoutError) as error:
            self._set_ready(False, str(error) or "it accepts no connection")
            self._doubted.set()
            raise Broken(str(self._problem)) from None

    def keep(self, wire: Wire) -> None:
        self._idle.append((time.monotonic(), wire))

    def close_idle(self, older_than: float = _REUSE_SECONDS) -> None:
        while self._idle and time.monotonic() - self._idle[0][0] >= older_than:
            self._idle.popleft()[1].close()

    def close(self) -> None:
        self._watcher.cancel()
        self.close_idle(older_than=0)

    async def _connect(self) -> Wire:
        host, _, port = self.endpoint.address.rpartition(":")
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, wire = await asyncio.get_running_loop().create_connection(
                    lambda: Wire(httptools.HttpResponseParser), host.strip("[]"), int(port)
                )
        except TimeoutError:
            raise
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise Broken(f"nothing answers on $PORT, at {self.endpoint.address} ({cause})") from None
        return wire

    async def _watch(self) -> None:
        failures = 0
        unready_since = time.monotonic()
        while True:
            try:
                async with asyncio.timeout(_PROBE_SECONDS):
                    await self._probe()
                failures = 0
                self._set_ready(True, None)
            except (Broken, TimeoutError) as error:
                # A server that handles one request at a time cannot answer while it works.
                if isinstance(error, Broken) or not self.in_flight:
                    failures += 1
                    if failures >= _FAILURES_TO_UNREADY or not self.ready:
                        self._set_ready(False, str(error) or f"no answer within {_PROBE_SECONDS} s")
            if self.ready:
                self._doubted.clear()
                await happened(self._doubted, _PROBE_EVERY)
                unready_since = time.monotonic()
            # Requests may be waiting, so ask often; a twentieth of a slow start is soon enough.
            await asyncio.sleep(min(max((time.monotonic() - unready_since) / 20, 0.01), 0.5))

    async def _probe(self) -> None:
        wire = await self._connect()
        path = self.endpoint.readiness
        try:
            if path is None:
                # Docker's port proxy accepts before the container listens, and then hangs up.
                if not self.ready:
                    await asyncio.sleep(0.02)
                    if wire.closed:
                        raise Broken(f"nothing answers on $PORT, at {self.endpoint.address}")
                return
            await wire.send(
                f"GET {path} HTTP/1.1\r\nhost: {self.endpoint.address}\r\n"
                "user-agent: rayfleet-probe\r\nconnection: close\r\n\r\n".encode()
            )
            status = (await wire.head()).status
            while await wire.body():
                pass
            if not 200 <= status < 400:
                raise Broken(f"GET {path} answers {status}")
        finally:
            wire.close()

    def _set_ready(self, ready: bool, problem: str | None) -> None:
        changed = ready != self.ready
        self.ready = ready
        self._problem = problem
        if changed:
            self._on_change()
