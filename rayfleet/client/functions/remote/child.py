"""The front's handle on its runner."""

import mmap
import os
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from .runner import CANCELLED_NUMBER, Runner
from .spawning import Definitions, new_folder
from .wire import Kind, Message, Part, Wire

assert not TYPE_CHECKING or sys.platform != "win32"  # tells mypy that this runs only on nodes


class Child:
    """Forks a runner, which first calls `leave_front`. The front has no threads, so forking is safe."""

    def __init__(self, initializer: Sequence[Part], most_bytes: int, leave_front: Callable[[], None]) -> None:
        self.is_ready = False
        self.exit_code: int | None = None
        self.wire = Wire(resumable=False)
        self._cancelled = mmap.mmap(-1, CANCELLED_NUMBER.size)
        self._function: Sequence[Part] = ()
        self._folder = new_folder()
        ours, theirs = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            ours.close()
            os.setpgid(0, 0)
            leave_front()
            runner = Runner(theirs, self._cancelled, most_bytes, Definitions(self._folder))
            sys.exit(runner.serve(initializer))
        theirs.close()
        with suppress(OSError):  # here too, so that the group exists before it is first signalled
            os.setpgid(self._pid, self._pid)
        ours.setblocking(False)
        self.wire.attach(ours)

    def start(self, call: Message, function: Sequence[Part]) -> None:
        if call.kind == Kind.CHUNK and function is not self._function:
            self._function = function
            self.wire.put(Message(Kind.FUNCTION, parts=function))
        self.wire.put(call)

    def interrupt(self, number: int) -> None:
        CANCELLED_NUMBER.pack_into(self._cancelled, 0, number)
        self.signal(signal.SIGINT)

    def signal(self, number: int) -> None:
        if self.exit_code is None:
            os.kill(self._pid, number)

    def dismiss(self) -> None:
        """Let it exit as a program does, once it has answered its call."""
        if self.wire.socket:
            with suppress(OSError):
                self.wire.socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        """Kill it with the processes that its calls have started."""
        with suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)
        self.signal(signal.SIGKILL)  # a call may have changed its group

    def has_just_exited(self) -> bool:
        if self.exit_code is not None:
            return False
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if pid:
            code = os.waitstatus_to_exitcode(status)
            self.exit_code = code if code >= 0 else 128 - code
            shutil.rmtree(self._folder, ignore_errors=True)
        return bool(pid)
