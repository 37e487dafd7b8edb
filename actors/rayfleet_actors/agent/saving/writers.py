"""Which files an attempt's processes have open for writing, and whether TERM would end them at once."""

import os
import posixpath
import re
import signal
import stat
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rayfleet.storage.scanning import Found
from rayfleet_actors.agent.launchers.launcher import Job, Running
from rayfleet_actors.agent.launchers.streams import run_beside
from rayfleet_actors.agent.supervisor.family import Families
from rayfleet_actors.agent.threads import on_own_thread

_LOOK_INSIDE = "cd /proc && for p in [0-9]*; do [ $p = $$ ] || { cat $p/status; ls -l $p/fd/; }; done; true"
_OPEN_FOR_WRITING = re.compile(r"^l.w.* -> (/.*)$", re.M)
_SIGNAL_MASKS = re.compile(r"^Sig(?:Cgt|Ign):\s*([0-9a-f]+)$", re.M)
_INITS = ("docker-init", "tini", "dumb-init")  # they only pass TERM on


@dataclass(frozen=True)
class Writers:
    """One look at an attempt's processes. A file is named by `/` and its inode, or else by its own name."""

    at: float
    files: dict[str, bool] = field(default_factory=dict)  # and whether a process that has it outlives TERM
    outlives_term: bool = False  # any of them

    def has_open(self, found: Found) -> bool:
        return any(name in self.files for name in _names(found))

    def would_abandon(self, found: Found) -> bool:
        """Whether TERM ends all that write to this file, with no chance to finish it."""
        return self.has_open(found) and not any(map(self.files.get, _names(found)))


def _names(found: Found) -> tuple[str, str]:
    return f"/{found.inode}", posixpath.basename(found.path)


class _Process(NamedTuple):
    status: str  # as in /proc
    files: list[str]


async def find_writers(
    job: Job, running: Running, families: Families, children: Collection[str]
) -> Writers | None:
    """Look at an attempt, and at the containers that it started. Gives None if it cannot be seen into."""
    at = time.time()
    own = [running.container.id] if running.container else []

    def look(_: object) -> tuple[list[_Process], list[_Process]]:
        pids = families.scan().get(running.tag, []) if running.tag else _pids_in(own)
        return _read_processes(pids), _read_processes(_pids_in(children))

    processes, others = await on_own_thread(look)
    if running.container and not any(process.files for process in processes):
        # Only root sees into another user's processes, and an agent in a container sees none outside it.
        text = await run_beside(running, ["sh", "-c", _LOOK_INSIDE])
        processes = _parse_processes(text or "")
    if not processes:
        return None
    ignored = list(_INITS)
    spec = job.launch.spec
    if running.container and "trap" not in str(spec.script or spec.command):
        ignored.append("bash" if spec.script else "sh")  # the launcher's trap only keeps the container alive
    files: dict[str, bool] = {}
    outliving = [_outlives_term(process.status, ignored) for process in processes]
    for process, outlives in zip(processes + others, outliving + [False] * len(others), strict=True):
        files.update({name: outlives or files.get(name, False) for name in process.files})
    return Writers(at, files, any(outliving))


def _pids_in(containers: Collection[str]) -> list[int]:
    pids = []
    for name in filter(str.isdigit, os.listdir("/proc") if containers else ()):
        with suppress(OSError):
            membership = Path(f"/proc/{name}/cgroup").read_text(errors="replace")
            if any(container in membership for container in containers):
                pids.append(int(name))
    return pids


def _read_processes(pids: Iterable[int]) -> list[_Process]:
    processes = []
    for pid in pids:
        with suppress(OSError):  # it has ended, or is another user's
            status = Path(f"/proc/{pid}/status").read_text(errors="replace")
            processes.append(_Process(status, open_for_writing(pid)))
    return processes


def open_for_writing(pid: int) -> list[str]:
    """Name all that a process can write to, even its standard output. So it is empty only if unseen."""
    names = []
    for number in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{number}"
        with suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:  # the link's mode says how it was opened
                target = os.stat(link)
                names.append(f"/{target.st_ino}" if stat.S_ISREG(target.st_mode) else "/")
    return names


def _parse_processes(text: str) -> list[_Process]:
    parts = re.split(r"^(?=Name:)", text, flags=re.M)[1:]
    return [_Process(part, list(map(posixpath.basename, _OPEN_FOR_WRITING.findall(part)))) for part in parts]


def _outlives_term(status: str, ignored: Sequence[str]) -> bool:
    name = status.partition("\n")[0].removeprefix("Name:").strip()
    masks = _SIGNAL_MASKS.findall(status)
    return name not in ignored and any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)
