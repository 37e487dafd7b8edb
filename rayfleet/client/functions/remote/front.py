"""A worker's first process. It talks to the client, and hands the runner one call at a time.

It runs none of the user's code. So it answers while a call holds the interpreter's lock, knows which call
killed the runner, and keeps results and prints for a client that has lost its connection.
"""

import json
import select
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .child import Child  # type: ignore[attr-defined, unused-ignore]
from .output import Output
from .wire import BEAT_SECONDS, Kind, Message, Part, Wire

if TYPE_CHECKING:
    from .bootstrap import Door

assert not TYPE_CHECKING or sys.platform != "win32"  # tells mypy that this runs only on nodes

_MOST_UNSENT_BYTES = 2**23  # beyond this, the runner has to wait for the client
_LAST_WORDS_SECONDS = 2
_NEVER = float("inf")


class Front:
    def __init__(self, door: "Door") -> None:
        self._door = door
        self._client = Wire(resumable=True)
        self._outputs = [Output(descriptor, self._send_output) for descriptor in (1, 2)]
        self._signals, self._signals_in = socket.socketpair()
        self._settings: dict[str, Any] = {}
        self._initializer: Sequence[Part] = ()
        self._child: Child | None = None
        self._function: Sequence[Part] = ()
        self._waiting: dict[int, tuple[Message, Sequence[Part]]] = {}  # each call with its function
        self._running = 0  # the number of the runner's call
        self._cut_short: Kind | None = None  # the answer for that call, once it has been interrupted
        self._is_ending = False
        self._is_terminated = False
        self._was_killed = False
        self._beat_at = 0.0
        self._give_back_at = _NEVER
        self._time_out_at = _NEVER
        self._kill_at = _NEVER

    def serve(self, connection: socket.socket) -> None:
        self._signals_in.setblocking(False)
        signal.set_wakeup_fd(self._signals_in.fileno())
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        self._admit(connection, 0)
        while not (self._is_ending and (self._child is None or self._child.exit_code is not None)):
            self._read(self._wait())
            self._keep_time(time.monotonic())
            self._start_next()
            self._flush()
        self._say_last_words()
        sys.exit(self._exit_code())

    def _wait(self) -> list[Any]:
        wires = [wire for wire in (self._client, self._child and self._child.wire) if wire and wire.socket]
        is_held_up = self._client.unsent_bytes > _MOST_UNSENT_BYTES and not self._is_terminated
        sources: list[Any] = [self._signals, *self._door.sockets()]
        sources += [wire.socket for wire in wires if wire is self._client or not is_held_up]
        if not is_held_up:
            sources += self._outputs
        sinks: list[Any] = [wire.socket for wire in wires if wire.unsent_bytes]
        times = [self._beat_at, self._time_out_at, self._kill_at]
        if self._waiting:
            times.append(self._give_back_at)
        times += [output.due_at for output in self._outputs if output.due_at]
        return select.select(sources, sinks, [], max(0, min(times) - time.monotonic()))[0]

    def _read(self, readable: list[Any]) -> None:
        for output in self._outputs:  # first, so that a call's prints come before its result
            if output in readable:
                output.read()
        if self._child and self._child.wire.socket in readable:
            self._hear_runner(self._child)
        if self._client.socket in readable:
            _read_once(self._client)
            for message in self._client.take():
                self._obey(message)
        if self._signals in readable:
            self._follow_signals(self._signals.recv(1024))
        if admitted := self._door.attend(readable):
            self._admit(*admitted)

    def _flush(self) -> None:
        for wire in (self._child and self._child.wire, self._client):
            if wire and wire.socket and wire.unsent_bytes:
                try:
                    wire.flush()
                except OSError:
                    wire.detach()

    # The client.

    def _admit(self, connection: socket.socket, received: int) -> None:
        if not self._client.can_resume_at(received):  # a later connection has overtaken it
            connection.close()
            return
        connection.setblocking(False)
        with suppress(OSError):  # the next read notices
            connection.send(self._client.received.to_bytes(8, "little"))
        self._client.attach(connection, received)

    def _obey(self, message: Message) -> None:
        if message.kind == Kind.SETUP:
            self._settings = json.loads(bytes(message.parts[0]))
            self._initializer = message.parts[1:]
            self._start_runner()
        elif message.kind == Kind.FUNCTION:
            self._function = message.parts
        elif message.kind == Kind.CANCEL:
            self._cancel(message.number)
        elif message.kind == Kind.END:
            self._end()
            self._kill_at = min(self._kill_at, time.monotonic() + self._settings["grace"])
        else:
            self._waiting[message.number] = message, self._function

    def _send_output(self, descriptor: int, data: bytes) -> None:
        self._client.put(Message(Kind.OUTPUT, descriptor, [data]))

    def _cancel(self, number: int) -> None:
        if self._waiting.pop(number, None):
            self._client.put(Message(Kind.CANCELLED, number))
        elif number == self._running:
            self._interrupt(Kind.CANCELLED)

    def _interrupt(self, answer: Kind) -> None:
        self._time_out_at = _NEVER
        if self._child and self._cut_short is None:
            self._cut_short = answer
            self._child.interrupt(self._running)
            self._kill_at = time.monotonic() + self._settings["grace"]

    def _keep_time(self, now: float) -> None:
        for output in self._outputs:
            if output.due_at and now >= output.due_at:
                output.release()
        if now >= self._give_back_at:
            for number in self._waiting:
                self._client.put(Message(Kind.GIVEN_BACK, number))
            self._waiting.clear()
        if now >= self._time_out_at:
            self._interrupt(Kind.TIMED_OUT)
        if self._child and now >= self._kill_at:
            self._kill_at = _NEVER
            self._was_killed = True
            self._child.kill()
        if now >= self._beat_at:
            self._beat_at = now + BEAT_SECONDS
            self._client.acknowledge()

    def _say_last_words(self) -> None:
        """Send what is left, and let the client close first: closing on unread bytes would discard ours."""
        connection = self._client.socket
        if connection is None:
            return
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        connection.settimeout(_LAST_WORDS_SECONDS)
        with suppress(OSError):
            while self._client.unsent_bytes and time.monotonic() < deadline:
                self._client.flush()
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(2**16) and time.monotonic() < deadline:
                pass

    # The runner.

    def _start_runner(self) -> None:
        self._child = Child(self._initializer, self._settings["most_bytes"], self._leave)

    def _leave(self) -> None:
        """In a new runner, let go of all that is the front's."""
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for each in (self._signals, self._signals_in, *self._door.sockets()):
            each.close()
        self._client.detach()
        self._waiting.clear()
        for output in self._outputs:
            output.take_its_place()

    def _start_next(self) -> None:
        child = self._child
        if self._running or self._is_ending or not (self._waiting and child and child.is_ready):
            return
        self._running = next(iter(self._waiting))
        now = time.monotonic()
        self._give_back_at = now + self._settings["hold"]
        self._time_out_at = now + self._settings["timeout"]
        child.start(*self._waiting.pop(self._running))

    def _hear_runner(self, child: Child) -> bool:
        has_read = _read_once(child.wire)
        for message in child.wire.take():
            for output in self._outputs:
                output.release()
            if self._is_terminated:  # a call that TERM has cut short has no result, whatever it returns
                continue
            if message.kind == Kind.READY:
                child.is_ready = True
                self._client.put(message)
            if message.kind == Kind.ERROR and not message.number:
                self._client.put(message)
            elif self._running and not self._was_killed:
                self._finish(message)
        return has_read

    def _finish(self, answer: Message) -> None:
        """Answer for the running call. If its runner was killed, `answer` is the next one's READY."""
        self._client.put(Message(self._cut_short, self._running) if self._cut_short else answer)
        self._running = 0
        self._cut_short = None
        self._time_out_at = _NEVER
        self._give_back_at = _NEVER
        if not self._is_ending:
            self._kill_at = _NEVER

    def _follow_signals(self, numbers: bytes) -> None:
        child = self._child
        if signal.SIGTERM in numbers:
            self._is_terminated = True
            self._end()
            if child:
                child.signal(signal.SIGTERM)
        if child and child.has_just_exited():
            self._bury(child)

    def _bury(self, child: Child) -> None:
        for output in self._outputs:
            output.read()
            output.release()
        while child.wire.socket and self._hear_runner(child):
            pass
        child.wire.detach()
        child.is_ready = False
        if self._is_ending:
            return
        self._kill_at = _NEVER
        if self._was_killed:
            self._was_killed = False
            self._start_runner()
        else:
            # The client answers with END. Exiting only then, with the runner's code, loses no earlier result.
            self._client.put(Message(Kind.DIED, self._running))

    def _end(self) -> None:
        self._is_ending = True
        if self._child:
            self._child.dismiss()

    def _exit_code(self) -> int:
        if self._child is None or self._was_killed:
            return 0
        return self._child.exit_code or 0


def _read_once(wire: Wire) -> bool:
    try:
        return wire.read()
    except OSError:
        wire.detach()
        return False
