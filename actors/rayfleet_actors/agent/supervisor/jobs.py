"""What the supervisor keeps for each attempt: a process that it spawned, or a container that it follows."""

import os
import resource
import signal
import time
from typing import Any, NamedTuple

from rayfleet_actors.agent.supervisor.family import TAG_LIMIT, signal_all
from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.supervisor.frames import Frames
from rayfleet_actors.agent.supervisor.keyboards import Keyboard
from rayfleet_actors.agent.supervisor.logs import LogWriter
from rayfleet_actors.agent.supervisor.processes import look_at
from rayfleet_actors.agent.supervisor.protocol import KILL_PATIENCE, Message
from rayfleet_actors.agent.supervisor.ptys import open_pty
from rayfleet_actors.agent.supervisor.screens import Screen
from rayfleet_actors.agent.supervisor.stopping import Stop

_KILLED = 128 + signal.SIGKILL.value


class Tty(NamedTuple):
    screen: Screen
    keyboard: Keyboard


class Job:
    """An attempt whose output goes to its log.

    Each field of an order is converted at once, so that a bad one is refused and cannot raise later.
    """

    def __init__(self, node: NodeFolder, order: Message, resume_log: bool) -> None:
        self.name: str = order["name"]
        self.folder = node.attempt(self.name)
        self.log = LogWriter(self.folder, int(order["log_bytes"]), order["secrets"], resume_log)
        self.output: int | None = None  # the descriptor that is read, and for a terminal also written
        self.tty: Tty | None = None
        self.pid = 0
        self.env: dict[str, str] = {}  # kept for a later agent, as its secrets are never on disk

    def take_output(self, output: bytes) -> None:
        self.log.write(output)
        if self.tty:
            self.tty.screen.add(output)

    def close_output(self) -> None:
        if self.output is not None:
            os.close(self.output)
            self.output = None


class ProcessJob(Job):
    def __init__(self, node: NodeFolder, order: Message) -> None:
        super().__init__(node, order, resume_log=False)
        self.env = order["env"]
        self.tag = int(order["tag"])
        self.leftover_grace = float(order["leftover_grace"])
        self.exit_code: int | None = None
        self.began = time.monotonic()
        self._stop = Stop()
        self._kill_at = float("inf")
        self._killed_at = float("inf")
        self._kill_patience = float(order.get("kill_patience", KILL_PATIENCE))

    def spawn(self, argv: list[str]) -> None:
        """Start the command in a session of its own, with its tag, writing to a new pipe."""
        reading, writing = os.pipe()
        try:
            self._spawn(argv, [(os.POSIX_SPAWN_DUP2, writing, 1), (os.POSIX_SPAWN_DUP2, writing, 2)])
        except Exception:
            os.close(reading)
            raise
        finally:
            os.close(writing)
        self.output = reading

    def _spawn(self, argv: list[str], file_actions: list[Any]) -> None:
        own_limit = resource.getrlimit(TAG_LIMIT)
        try:
            os.putenv("PATH", self.env["PATH"])  # posix_spawnp searches the supervisor's own
            resource.setrlimit(TAG_LIMIT, (self.tag, own_limit[1]))
            self.pid = os.posix_spawnp(
                argv[0],
                argv,
                self.env,
                file_actions=file_actions,
                setsid=True,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        finally:
            resource.setrlimit(TAG_LIMIT, own_limit)

    def end_within(self, grace: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def signal_family(self, family: list[int], now: float) -> Message | None:
        """Send TERM to each process in its turn, and KILL after the grace.

        Returns None while there is something to wait for, and then the facts of the end.
        """
        pids = set(family)
        if self.exit_code is None:
            pids.add(self.pid)
        if not pids:
            return {"exit_code": self.exit_code, "survivors": []}
        if now < self._kill_at:
            self._tell(pids, now)
            return None
        self._killed_at = min(self._killed_at, now)
        survivors = signal_all(pids, signal.SIGKILL)  # those of another user
        if self.exit_code is not None and len(pids) == len(survivors):
            return {"exit_code": self.exit_code, "survivors": survivors}
        if now - self._killed_at < self._kill_patience:
            return None
        code = _KILLED if self.exit_code is None else self.exit_code
        return {"exit_code": code, "survivors": survivors, "stuck": sorted(pids)}

    def _tell(self, pids: set[int], now: float) -> None:
        if self._stop.is_waiting(pids, now):
            return
        signals = self._stop.next_signals(look_at(pids))
        signal_all(signals.pause, signal.SIGSTOP)
        signal_all(signals.tell, signal.SIGTERM)
        signal_all(signals.hang_up, signal.SIGHUP)
        signal_all(signals.tell, signal.SIGCONT)


class TerminalJob(ProcessJob):
    """A process on a terminal."""

    def __init__(self, node: NodeFolder, order: Message) -> None:
        super().__init__(node, order)
        self.tty = Tty(Screen(), Keyboard())
        self._size = int(order["columns"]), int(order["rows"])
        self._its_end: int | None = None  # kept open, or a program that closes all of its own is hung up

    def spawn(self, argv: list[str]) -> None:
        self.output, self._its_end = open_pty(*self._size)
        try:
            # A session's leader comes to control the terminal that it opens.
            opening = (os.POSIX_SPAWN_OPEN, 0, os.ttyname(self._its_end), os.O_RDWR, 0)
            self._spawn(argv, [opening, (os.POSIX_SPAWN_DUP2, 0, 1), (os.POSIX_SPAWN_DUP2, 0, 2)])
        except Exception:
            self.close_output()
            raise

    def close_output(self) -> None:
        super().close_output()
        if self._its_end is not None:
            os.close(self._its_end)
            self._its_end = None


class ContainerJob(Job):
    """Docker answers with an HTTP head, and then sends the output: in frames, unless it is a terminal's."""

    def __init__(self, node: NodeFolder, order: Message) -> None:
        super().__init__(node, order, resume_log=True)
        self.attached = False
        self._head = b""
        self._frames = Frames()

    def decode(self, data: bytes) -> bytes | None:
        """Return the container's output in what Docker sent, or None if Docker has refused."""
        if not self.attached:
            self._head, blank_line, data = (self._head + data).partition(b"\r\n\r\n")
            if not blank_line:
                return b""
            if not self._head.startswith((b"HTTP/1.1 101", b"HTTP/1.1 200")):
                return None
            self.attached = True
        return data if self.tty else b"".join(piece for _, piece in self._frames.feed(data))
