"""Makes sure that a node has one agent.

Ray cannot end an actor whose process is frozen, and starts its successor all the same. If the old one woke,
it would carry out the orders that were waiting for it, and start attempts a second time.
"""

import fcntl
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_LOCK_FILE = "agent.lock"
_PATIENCE = 10  # seconds; a process that outlasts KILL for this long will run no code of its own again


def end_predecessor(state: Path) -> None:
    """Kill the node's last agent if it still lives, and take its place until this process ends. Blocks."""
    # A full or read-only disk must not keep the agent from starting, since it is the agent that reports one.
    with suppress(OSError):
        lock = os.open(state / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)  # closing it would unlock it
        deadline = time.monotonic() + _PATIENCE
        while not _try_to_lock(lock):
            if time.monotonic() > deadline:
                return
            with suppress(ValueError, ProcessLookupError):
                os.kill(int(os.pread(lock, 32, 0)), signal.SIGKILL)
            time.sleep(0.05)
        os.ftruncate(lock, 0)
        os.pwrite(lock, str(os.getpid()).encode(), 0)


def _try_to_lock(lock: int) -> bool:
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock's, no child inherits this lock
    except (BlockingIOError, PermissionError):
        return False
    return True
