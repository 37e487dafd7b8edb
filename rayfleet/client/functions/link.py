"""The client's conversation with one attempt of a worker, across any number of connections."""

import codecs
import json
import selectors
import ssl
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from rayfleet.client.functions import pacing, packing
from rayfleet.client.functions.calls import Call
from rayfleet.client.functions.dialing import Dialer, Tunnel
from rayfleet.client.functions.errors import rebuild
from rayfleet.client.functions.loop import Loop
from rayfleet.client.functions.remote.pickling import load
from rayfleet.client.functions.remote.wire import BEAT_SECONDS, Kind, Message, Part, Wire
from rayfleet.specs.units import format_seconds

GRACE_SECONDS = 10.0  # for a cancelled call to end, and for a worker's own exit
SILENT_SECONDS = 4.0 * BEAT_SECONDS
_ENDING_SECONDS = 2.0
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_STREAMS = {1: "stdout", 2: "stderr"}


class Owner(Protocol):
    timeout: float  # of each call

    def requeue(self, call: Call) -> None: ...

    def note_duration(self, seconds: float) -> None: ...

    def break_down(self, why: str, cause: BaseException | None = None) -> None: ...


class Link:
    """All of it runs on the loop's thread."""

    def __init__(
        self, owner: Owner, loop: Loop, id: str, dialer: Dialer, initializer: Sequence[Part]
    ) -> None:
        self.calls: dict[int, Call] = {}  # in the order in which the worker runs them
        self.was_ready = False
        self.is_held_up = False  # it has given calls back, and is still at the one before them
        self.died_in: int | None = None  # the number of the call, or 0
        self.hold = 0.0
        self.answered_at = self.heard_at = time.monotonic()
        self._owner = owner
        self._loop = loop
        self._id = id
        self._dialer = dialer
        self._initializer = initializer
        self._wire = Wire(resumable=True, not_now=_NOT_NOW)
        self._function: Sequence[Part] | None = None
        self._decoders = {number: codecs.getincrementaldecoder("utf-8")("replace") for number in _STREAMS}
        self._is_ending = False
        self._is_closed = False
        self._dial()

    @property
    def is_connected(self) -> bool:
        return self._wire.socket is not None

    @property
    def takes_calls(self) -> bool:
        return self.was_ready and self.is_connected and not self._is_ending

    def send(self, call: Call) -> None:
        parts = call.parts
        function = call.function
        if call.done():  # checked last, as another thread's `cancel` lets go of those two
            return
        if not self.calls:
            self.answered_at = time.monotonic()
        call.is_sent = True
        self.calls[call.number] = call
        if function is not None and function is not self._function:
            self._function = function
            self._wire.put(Message(Kind.FUNCTION, parts=function))
        self._wire.put(Message(Kind.CALL if function is None else Kind.CHUNK, call.number, parts))

    def cancel(self, call: Call) -> None:
        self._wire.put(Message(Kind.CANCEL, call.number))

    def end(self) -> None:
        if not self._is_ending:
            self._is_ending = True
            self._wire.put(Message(Kind.END))

    def close(self) -> None:
        self._is_closed = True
        self._dialer.hang_up()
        self._detach()

    def flush(self) -> None:
        if not (self._wire.socket and self._wire.unsent_bytes):
            return
        try:
            self._wire.flush()
        except OSError:
            self._reconnect()
        else:
            self._loop.watch(self._wire.socket, self._on_ready, for_writing=bool(self._wire.unsent_bytes))

    def reconnect_if_silent(self, now: float) -> None:
        if self.is_connected and now - self.heard_at > SILENT_SECONDS:
            self._reconnect()

    # The connection.

    def _dial(self, delay: float = 0.0) -> None:
        self._dialer.dial(
            self._wire.received,
            delay,
            on_open=lambda tunnel: self._loop.post(self._attach, tunnel),
            on_error=lambda cause: self._loop.post(self._give_up, cause),
        )

    def _attach(self, tunnel: Tunnel) -> None:
        if self._is_closed:
            tunnel.socket.close()
            return
        self._wire.attach(tunnel.socket, tunnel.peer_received)
        self._loop.watch(tunnel.socket, self._on_ready)
        self.heard_at = time.monotonic()
        if not self.hold:
            self.hold = pacing.hold_seconds(tunnel.round_trip)
            settings = {
                "hold": self.hold,
                "timeout": self._owner.timeout,
                "grace": GRACE_SECONDS,
                "most_bytes": packing.MOST_BYTES,
            }
            self._wire.put(Message(Kind.SETUP, parts=[json.dumps(settings).encode(), *self._initializer]))
        self._on_ready(selectors.EVENT_READ)  # TLS may hold bytes that the selector knows nothing of

    def _give_up(self, cause: str) -> None:
        if not (self._is_closed or self._is_ending):
            self._owner.break_down(f"Worker {self._id} runs, but cannot be reached. {cause}")

    def _detach(self) -> None:
        if self._wire.socket:
            self._loop.forget(self._wire.socket)
            self._wire.detach()

    def _reconnect(self) -> None:
        self._detach()
        # One that is ending has most likely ended, which the head is about to tell.
        self._dial(delay=_ENDING_SECONDS if self._is_ending else 0.0)

    def _on_ready(self, events: int) -> None:
        if not (events & selectors.EVENT_READ and self.is_connected):
            return
        try:
            if self._wire.read():
                self.heard_at = time.monotonic()
        except OSError:
            self._reconnect()
        for message in self._wire.take():
            self._hear(message)

    # What the worker says.

    def _hear(self, message: Message) -> None:
        if message.kind == Kind.OUTPUT:
            self._print(message)
        elif message.kind == Kind.READY:
            self.was_ready = True
            self.answered_at = self.heard_at
        elif message.kind == Kind.DIED:
            self.died_in = message.number
            self.end()
        elif not message.number:
            error = rebuild(message.parts, self._id)
            self._owner.break_down(f"The initializer raised {type(error).__name__}: {error}", error)
        elif message.kind == Kind.GIVEN_BACK:
            self.is_held_up = len(self.calls) > 1
            self._owner.requeue(self.calls.pop(message.number))
        else:
            self._finish(self.calls.pop(message.number), message)

    def _finish(self, call: Call, answer: Message) -> None:
        self.is_held_up = False
        self.answered_at = self.heard_at
        if answer.kind == Kind.CANCELLED:
            return
        if answer.kind == Kind.TIMED_OUT:
            limit = format_seconds(self._owner.timeout)
            call.fail(
                TimeoutError(f"The call was interrupted after {limit}, which is the executor's timeout.")
            )
            return
        self._owner.note_duration(answer.seconds)
        if answer.kind == Kind.ERROR:
            call.fail(rebuild(answer.parts, self._id))
            return
        try:
            result = load(answer.parts)
        except Exception as error:
            error.add_note(
                "The function returned, but its result cannot be unpickled here. Return plain values."
            )
            call.fail(error)
        else:
            call.succeed(result)

    def _print(self, message: Message) -> None:
        text = self._decoders[message.number].decode(bytes(message.parts[0]))
        name = _STREAMS[message.number]
        if running := next(iter(self.calls.values()), None):
            running.context.run(_write, name, text)
        else:
            _write(name, text)


def _write(stream_name: str, text: str) -> None:
    with suppress(Exception):  # there may be no such stream, or a closed one
        stream = getattr(sys, stream_name)
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode(stream.encoding, "replace").decode(stream.encoding))
        stream.flush()
