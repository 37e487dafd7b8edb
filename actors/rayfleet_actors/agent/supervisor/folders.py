"""What the agent keeps on disk. The supervisor uses this too, so it imports little."""

import errno
import fcntl
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class NodeFolder:
    """The paths below a node's state folder."""

    def __init__(self, state: str | os.PathLike[str]) -> None:
        self.state = os.path.abspath(state)
        self.root = f"{self.state}/agent"
        self.attempts = f"{self.root}/attempts"
        self.supervisor_socket = f"{self.root}/supervisor.sock"
        self.supervisor_lock = f"{self.root}/supervisor.lock"
        self.forgotten = f"{self.root}/forgotten-1"  # lines of text, so the format is in the name
        self.used_docker = f"{self.root}/used-docker"
        self.other_disks = f"{self.root}/other-disks"  # links to our folders on them
        self._identity = f"{self.root}/identity"

    def create(self) -> None:
        for path in (self.state, self.root, self.attempts):
            os.makedirs(path, mode=0o700, exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(os.urandom(24).hex(), self._identity)  # a link is never seen half written

    @property
    def mark(self) -> str:
        """The text that tells this node's processes and containers from all others on the machine."""
        return os.readlink(self._identity)[:16]

    @property
    def signing_key(self) -> bytes:
        return os.readlink(self._identity)[16:].encode()

    def attempt(self, name: str) -> str:
        """Return the folder of an attempt's record and log."""
        return f"{self.attempts}/{name}"


def supervisor_pid(folder: NodeFolder) -> int | None:
    """Return the supervisor's pid if it lives, which it does for as long as its file is locked."""
    with suppress(FileNotFoundError, ValueError), open(folder.supervisor_lock) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read())
    return None


def attempt_name(action: str, number: int) -> str:
    return f"{action}.{number}"


def idle_name(attempt: str) -> str:
    """Name the process that keeps a failed attempt open. Its folder is inside that attempt's."""
    return f"{attempt}/idle"


def begin_record(attempt: str, facts: dict[str, Any]) -> None:
    """Create an attempt's record. This succeeds only once, and the attempt is started only afterwards.

    The agent stamps the facts with their format, as the supervisor that writes them may be older.
    """
    with suppress(FileExistsError):
        os.mkdir(attempt, 0o700)
    _append(attempt, facts, os.O_CREAT | os.O_EXCL)


def add_to_record(attempt: str, **facts: Any) -> None:
    with suppress(OSError):  # a full disk must not keep an action from being stopped or reported
        _append(attempt, facts, 0)


def _append(attempt: str, facts: dict[str, Any], flags: int) -> None:
    descriptor = os.open(f"{attempt}/record", os.O_WRONLY | os.O_APPEND | flags, 0o600)
    try:
        line = b"\n" + json.dumps(facts).encode()
        if os.write(descriptor, line) < len(line):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    finally:
        os.close(descriptor)


def read_record(attempt: str) -> dict[str, Any]:
    """Merge the lines of a record, the latest winning. It is empty for an attempt that never began."""
    facts: dict[str, Any] = {}
    with suppress(FileNotFoundError, NotADirectoryError), open(f"{attempt}/record", "rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, RecursionError):  # torn by a full disk or a power cut
                facts.update(json.loads(line))
    return facts


@contextmanager
def short_path(path: str) -> Iterator[str]:
    """Give the path another name, within the 108 bytes that a socket's address may have."""
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def listen_at(path: str) -> socket.socket:
    with suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    with short_path(path) as address:
        listener.bind(address)
    listener.listen(512)
    listener.setblocking(False)
    return listener
