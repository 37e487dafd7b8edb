"""What Linux, macOS and Windows do differently with files and waits, behind one name each."""

import errno
import os
import stat
import sys
import threading

_PROGRAM_STARTS = (b"#!", b"\x7fELF")

if sys.platform == "win32":
    LONGEST_WAIT: float | None = 0.2  # in seconds: Ctrl-C is noticed only between waits
    KEEPS_MODES = False  # there is only a read-only flag, under which a file cannot be replaced
    _seeking = threading.Lock()

    def open_unfollowed(path: str, flags: int, mode: int = 0o600) -> int:
        """Open a file for its bytes. Raises OSError for a link."""
        if os.path.islink(path):
            raise OSError(errno.ELOOP, "It is a link", path)
        return os.open(path, flags | os.O_BINARY, mode)

    def _read_some(descriptor: int, size: int, start: int) -> bytes:
        with _seeking:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, size)

    def changed_ns(status: os.stat_result) -> int:
        """Say when a file last changed. Windows gives the time of its creation as `st_ctime`."""
        return max(status.st_ctime_ns, status.st_mtime_ns)

else:
    LONGEST_WAIT: float | None = None
    KEEPS_MODES = True
    _read_some = os.pread

    def open_unfollowed(path: str, flags: int, mode: int = 0o600) -> int:
        """Open a file for its bytes. Raises OSError for a link, and never waits for a pipe."""
        return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)

    def changed_ns(status: os.stat_result) -> int:
        """Say when a file last changed, by a time that no program can set back."""
        return status.st_ctime_ns


def read_at(descriptor: int, start: int, size: int) -> bytes:
    """Read until there is enough or the file ends. Threads may share the descriptor."""
    data = b""
    while len(data) < size:
        more = _read_some(descriptor, size - len(data), start + len(data))
        if not more:
            break
        data += more
    return data


def mode_of(path: str | os.PathLike[str], status: os.stat_result) -> int:
    """Give a file's `st_mode`. Where the disk keeps none, a script or a Linux program is executable."""
    if KEEPS_MODES or not stat.S_ISREG(status.st_mode):
        return status.st_mode
    with open(path, "rb") as file:
        is_program = file.read(4).startswith(_PROGRAM_STARTS)
    return stat.S_IFREG | (0o755 if is_program else 0o644)


def join_interruptibly(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(LONGEST_WAIT)


def slashed(path: str | os.PathLike[str]) -> str:
    """Spell a path of this machine with `/`, as nodes, archives and patterns do."""
    return os.fspath(path).replace(os.sep, "/")
