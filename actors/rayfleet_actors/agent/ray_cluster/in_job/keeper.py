"""Stays above one node's Ray processes, and ends them all at once. It does not import Ray."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .settings import Settings

START = "start"  # the argument with which the program runs `ray start`
_SET_CHILD_SUBREAPER = 36
_LOOK_SECONDS = 0.2
_GOODBYE_SECONDS = 1.0
_STOP_SECONDS = 300  # the scheduler may be restarting
_TAIL_BYTES = 4000
# The processes without which a node is of no use, by the end of a word of their command, with their logs.
_VITAL = {
    "/raylet/raylet": ("raylet.out", "raylet.err"),
    "/gcs/gcs_server": ("gcs_server.out", "gcs_server.err"),
    "/v2/monitor.py": ("monitor.log", "monitor.err"),
}


def say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"rayfleet: {text}\n".encode(errors="replace"))


class Keeper:
    def __init__(self, own: Settings) -> None:
        self._own = own
        self._is_told_to_end = False
        self._vital: dict[int, str] = {}

    def run(self, on_ready: Callable[[], object]) -> int:
        """Start Ray, and return an exit code once it has ended, by itself or after TERM."""
        # `ray start` leaves its daemons behind. As orphans they come here, and their ends are seen.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.signal(signal.SIGTERM, self._on_term)
        self._make_temp()
        try:
            if not self._start():
                return 1
            on_ready()
            return self._watch()
        finally:
            self._end_ray()
            if self._own.storage:
                with suppress(OSError):
                    os.unlink(self._own.temp)

    def _on_term(self, *_: object) -> None:
        self._is_told_to_end = True

    def _make_temp(self) -> None:
        if self._own.storage:
            os.symlink(self._own.storage, self._own.temp)
        else:
            os.makedirs(self._own.temp, mode=0o700, exist_ok=True)  # a restarted container has it
        Path(self._own.messages).write_bytes(b"")

    def _start(self) -> bool:
        output = Path(self._own.temp, "start.log")
        with output.open("wb") as log:
            command = [sys.executable, sys.argv[0], START]
            starter = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        while starter.poll() is None:
            if self._is_told_to_end:
                return False
            time.sleep(_LOOK_SECONDS / 4)
        self._vital = {pid: name for pid in _children() if (name := _vital_name(pid))}
        if starter.returncode or not self._vital:
            say(f"Ray did not start:\n{_tail(output)}")
            return False
        return True

    def _watch(self) -> int:
        with open(self._own.messages, encoding="utf-8") as messages:
            while not self._is_told_to_end:
                time.sleep(_LOOK_SECONDS)
                for line in messages.readlines():
                    say(line.rstrip())
                with suppress(OSError):  # or the machine's cleaner of /tmp would take it after some days
                    os.utime(self._own.temp, follow_symlinks=False)
                if ended := self._reap():
                    return self._explain(*ended)
        return 0

    def _reap(self) -> tuple[str, int] | None:
        """Collect the children that have ended. If one was vital, give its name and its status."""
        with suppress(ChildProcessError):
            pid, status = os.waitpid(-1, os.WNOHANG)
            while pid:
                if pid in self._vital:
                    return self._vital.pop(pid), status
                pid, status = os.waitpid(-1, os.WNOHANG)
        return None

    def _explain(self, name: str, status: int) -> int:
        if status == 0 and self._own.head is None:
            say("Ray has let this worker go.")
            return self._await_term()
        logs = (_tail(Path(self._own.temp, "session_latest", "logs", log)) for log in _VITAL[name])
        how = f"signal {os.WTERMSIG(status)}" if os.WIFSIGNALED(status) else f"code {os.WEXITSTATUS(status)}"
        say(f"Ray's {os.path.basename(name)} ended with {how}, so Ray ends here. Its log ends:")
        say("\n".join(filter(None, logs)))
        return 1

    def _await_term(self) -> int:
        """Wait for the stop that the autoscaler is about to ask for, as a worker that exits has failed."""
        deadline = time.monotonic() + _STOP_SECONDS
        while not self._is_told_to_end and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
        return 0

    def _end_ray(self) -> None:
        if self._own.head is None and self._vital:
            # A raylet that says goodbye is missed at once, so its tasks are tried again without a wait.
            for pid in self._vital:
                os.kill(pid, signal.SIGTERM)
            deadline = time.monotonic() + _GOODBYE_SECONDS
            while not self._reap() and time.monotonic() < deadline:
                time.sleep(_LOOK_SECONDS / 4)
        while children := _children():  # each round's orphans are the next round's children
            for pid in children:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            for pid in children:
                os.waitpid(pid, 0)


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.append(int(pid))
    return found


def _vital_name(pid: int) -> str | None:
    with suppress(OSError):
        words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:3]
        return next((name for name in _VITAL for word in words if word.endswith(name)), None)
    return None


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").strip()
    return ""
