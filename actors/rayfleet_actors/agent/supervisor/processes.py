"""A process as /proc shows it, on the node or inside a container."""

import os
import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

LONGEST_COMMAND = 2**14
_EXITING = 0x4  # the kernel's PF_EXITING
_FLAGS_FIELD = 6  # of /proc/PID/stat, counted from the one after the name
_IGNORED_FIELD = 30
_CAUGHT_FIELD = 31


class Process(NamedTuple):
    pid: int
    parent: int
    words: tuple[str, ...]
    handles_term: bool = False
    ignores_interrupt: bool = False  # as a script's background jobs do
    input: str = ""  # what the descriptor leads to, such as "pipe:[123]"; empty if that is hidden
    outputs: tuple[str, ...] = ()
    ignores_suspend: bool = False  # as a shell does that controls jobs


def described(pid: int, stat: bytes, command: bytes, streams: Sequence[str]) -> Process | None:
    """Read a process's `stat` and `cmdline`, and the links of its first three descriptors. None if dead."""
    fields = stat.rpartition(b")")[2].split()
    if len(fields) <= _CAUGHT_FIELD:
        return None
    state, threads = fields[0], int(fields[17])
    if state in b"ZX" and threads <= 1:
        return None
    return Process(
        pid,
        parent=int(fields[1]),
        words=tuple(os.fsdecode(command).rstrip("\0").split("\0")),
        handles_term=_has(fields[_CAUGHT_FIELD], signal.SIGTERM),
        ignores_interrupt=_has(fields[_IGNORED_FIELD], signal.SIGINT),
        input=streams[0],
        outputs=tuple(streams[1:]),
        ignores_suspend=_has(fields[_IGNORED_FIELD], signal.SIGTSTP),
    )


def _has(mask: bytes, number: int) -> bool:
    return bool(int(mask) >> (number - 1) & 1)


def look_at(pids: Iterable[int]) -> list[Process]:
    """Describe those of the node's processes that are still alive."""
    processes = []
    for pid in pids:
        streams = [_link(f"/proc/{pid}/fd/{number}") for number in range(3)]
        if process := described(pid, _read(f"/proc/{pid}/stat"), _read(f"/proc/{pid}/cmdline"), streams):
            processes.append(process)
    return processes


def is_exiting(pid: int) -> bool:
    """Whether a process has begun to exit, and has not finished."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return bool(fields and fields[0] not in b"ZX" and int(fields[_FLAGS_FIELD]) & _EXITING)


def set_oom_score(pid: int, adjustment: int) -> None:
    """Rank a process for the kernel, which kills the one with the highest score when memory runs out."""
    with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as score:
        score.write(str(adjustment))


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(LONGEST_COMMAND)
    return b""


def _link(path: str) -> str:
    with suppress(OSError):
        return os.readlink(path)
    return ""
