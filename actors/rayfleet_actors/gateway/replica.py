"""A replica as the gateway knows it: its connections, and whether it is ready."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from rayfleet_actors.gateway import probes
from rayfleet_actors.gateway.wire import Broken, Wire
from rayfleet_actors.protocol.gateway import Endpoint, EndpointStatus
from rayfleet_actors.waiting import happened

# Less than servers keep an idle connection (gunicorn 2 s, uvicorn 5 s): a POST cannot be sent again.
_REUSE_SECONDS = 1
_PROBE_SECONDS = 5
_LONGEST_PROBE_SECONDS = 320
_PROBE_EVERY = 2
_BUSY_AND_SILENT_SECONDS = 3600
_FAILURES_TO_UNREADY = 2


class Replica:
    def __init__(self, endpoint: Endpoint, service: str, on_change: Callable[[], None]) -> None:
        self.endpoint = endpoint
        self.ready = False
        self.listed = True
        self.in_flight = 0
        self.left_unanswered = False  # its last request ended without a response
        self._prefix = f"/{service}" if endpoint.keep_prefix else ""
        self._problem: str | None = None
        self._ready_since = 0.0
        self._answered_at = time.monotonic()
        self._on_change = on_change
        self._idle: deque[tuple[float, Wire]] = deque()
        self._doubted = asyncio.Event()
        self._watcher = asyncio.create_task(self._watch())

    def status(self) -> EndpointStatus:
        is_ready = self.ready and self.listed
        ready_for = time.monotonic() - self._ready_since if is_ready else 0
        return EndpointStatus(is_ready, self.in_flight, self._problem, ready_for)

    def note_answer(self) -> None:
        self.left_unanswered = False
        self._answered_at = time.monotonic()

    async def connection(self) -> Wire:
        """Give a connection, idle or new. After raising Broken, it is not ready until a probe says so."""
        self.close_idle()
        while self._idle:
            wire = self._idle.pop()[1]
            if wire.quiet:
                return wire
            wire.close()
        try:
            return await probes.connect(self.endpoint)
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

    async def _watch(self) -> None:
        failures = 0
        patience = _PROBE_SECONDS
        unready_since = time.monotonic()
        while True:
            try:
                async with asyncio.timeout(patience):
                    await self._probe()
                failures = 0
                patience = _PROBE_SECONDS
                self._set_ready(True, None)
            except (Broken, TimeoutError) as error:
                if isinstance(error, Broken) or not self._may_be_busy():
                    failures += 1
                    if failures >= _FAILURES_TO_UNREADY or not self.ready:
                        self._set_ready(False, str(error) or f"$PORT gives no answer within {patience} s")
                if isinstance(error, TimeoutError) and not (self.ready or self.endpoint.readiness):
                    patience = min(2 * patience, _LONGEST_PROBE_SECONDS)  # all its answers may be slow
            if self.ready:
                self._doubted.clear()
                await happened(self._doubted, _PROBE_EVERY)
                unready_since = time.monotonic()
            # Requests may be waiting, so ask often; a twentieth of a slow start is soon enough.
            await asyncio.sleep(min(max((time.monotonic() - unready_since) / 20, 0.01), 0.5))

    def _may_be_busy(self) -> bool:
        """A server of one request at a time cannot answer while it works; nor can a frozen one."""
        return bool(self.in_flight) and time.monotonic() - self._answered_at < _BUSY_AND_SILENT_SECONDS

    async def _probe(self) -> None:
        if self.endpoint.readiness:
            await probes.probe_readiness(self.endpoint, self.endpoint.readiness, self._prefix)
        elif self.left_unanswered or not self.ready:
            await probes.probe_for_any_answer(self.endpoint, self._prefix)
        else:
            await probes.probe_port(self.endpoint)  # which leaves no line in its log
            return
        self.note_answer()

    def _set_ready(self, ready: bool, problem: str | None) -> None:
        changed = ready != self.ready
        self.ready = ready
        self._problem = problem
        if changed:
            self._ready_since = time.monotonic()
            self._on_change()
