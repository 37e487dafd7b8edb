"""The process that runs the initializer and the calls, one at a time, on its main thread."""

import faulthandler
import mmap
import os
import signal
import socket
import struct
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from .pickling import ResultPickler, TooLarge
from .raised import describe
from .spawning import Definitions
from .wire import Kind, Message, Part, Wire

CANCELLED_NUMBER = struct.Struct("Q")
_MIB = 2**20


class Runner:
    """`cancelled` is shared memory that names the call which a SIGINT is meant for."""

    def __init__(
        self, connection: socket.socket, cancelled: mmap.mmap, most_bytes: int, definitions: Definitions
    ) -> None:
        self._definitions = definitions
        self._wire = Wire(resumable=False)
        self._wire.attach(connection)
        self._cancelled = cancelled
        self._most_bytes = most_bytes
        self._function: Sequence[Part] = ()
        self._running: int | None = None
        self._pid = os.getpid()

    def serve(self, initializer: Sequence[Part]) -> int:
        """Answer calls until the front has no more, and give the exit code."""
        faulthandler.enable()  # so that a crash in C code says where it was
        try:
            if initializer:
                self._call(initializer, is_initializer=True)
        except BaseException as error:
            self._exit_if_forked(error)
            traceback.print_exc()
            self._send(Message(Kind.ERROR, 0, describe(error)))
            return 1
        self._exit_if_forked()
        self._take_interrupts()
        self._send(Message(Kind.READY))
        for message in self._messages():
            if message.kind == Kind.FUNCTION:
                self._function = message.parts
            else:
                self._send(self._answer(message))
            del message  # or its arguments would be held while the worker idles
        self._wire.detach()
        return 0

    def _messages(self) -> Iterator[Message]:
        with suppress(OSError):
            while True:
                self._wire.read()
                yield from self._wire.take()

    def _send(self, message: Message) -> None:
        self._wire.put(message)
        with suppress(OSError):  # the next read notices
            while self._wire.unsent_bytes:
                self._wire.flush()

    def _answer(self, call: Message) -> Message:
        work = self._call if call.kind == Kind.CALL else self._call_each
        began = time.perf_counter()
        try:
            kind = Kind.RESULT
            parts = self._interruptibly(call.number, lambda: self._pickled(work(call.parts)))
        except BaseException as error:
            self._exit_if_forked(error)
            kind = Kind.ERROR
            parts = describe(error)
        self._exit_if_forked()
        self._take_interrupts()
        self._definitions.end_call()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # a call may have put anything there
                stream.flush()
        return Message(kind, call.number, parts, time.perf_counter() - began)

    def _exit_if_forked(self, error: BaseException | None = None) -> None:
        """End a process that the user's code has forked, as a program would, or it would answer calls too."""
        if os.getpid() != self._pid:
            raise error or SystemExit(0)

    def _interruptibly(self, number: int, work: Callable[[], list[Part]]) -> list[Part]:
        try:
            self._running = number
            self._interrupt()  # its signal may have come already
            return work()
        finally:
            self._running = None

    def _take_interrupts(self) -> None:
        """Handle SIGINT again after the user's code, as frameworks put in their own handlers."""
        signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, *_: object) -> None:
        if CANCELLED_NUMBER.unpack(self._cancelled) == (self._running,):
            self._running = None
            raise KeyboardInterrupt

    def _pickled(self, result: object) -> list[Part]:
        try:
            return ResultPickler("borrowed").parts_of(result, self._most_bytes)
        except TooLarge as error:
            raise ValueError(
                f"The result takes {error.args[0] // _MIB} MiB, and the limit is "
                f"{self._most_bytes // _MIB} MiB. Write it to a file among the executor's outputs instead."
            ) from None
        except Exception as error:
            error.add_note("The function returned, but its result cannot be pickled. Return plain values.")
            raise

    def _call(self, parts: Sequence[Part], is_initializer: bool = False) -> Any:
        function, arguments, keywords = self._loaded(parts, is_initializer)
        return function(*arguments, **keywords)

    def _call_each(self, parts: Sequence[Part]) -> list[Any]:
        # Loaded anew from a copy, so that what one chunk changes in it never reaches the next.
        function = self._loaded([self._function[0], *map(bytearray, self._function[1:])])
        return [function(*arguments) for arguments in self._loaded(parts)]

    def _loaded(self, parts: Sequence[Part], is_initializer: bool = False) -> Any:
        try:
            return self._definitions.load(parts, is_initializer)
        except ModuleNotFoundError as error:
            error.add_note(
                f"The worker needs the module {error.name!r} to load the call. "
                "Give the executor its folder as `code`, or its package in `requirements`."
            )
            raise
