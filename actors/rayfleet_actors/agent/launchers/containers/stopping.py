"""Sends TERM to a container's processes in turn. It works from the inside, which needs no root."""

import asyncio
import os
import re
import time
from collections.abc import Sequence

from rayfleet_actors.agent.launchers.launcher import Running
from rayfleet_actors.agent.launchers.streams import run_beside
from rayfleet_actors.agent.supervisor.processes import LONGEST_COMMAND, Process, described
from rayfleet_actors.agent.supervisor.stopping import Signals, Stop

_INIT = 1
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
_END_OF_FILES = "\n==> links <==\n"
_LOOK = (
    "cd /proc && command -v head >/dev/null || exit 1; "
    f"head -c {LONGEST_COMMAND} [0-9]*/stat [0-9]*/cmdline; printf '{_END_OF_FILES}'; "
    "ls -l [0-9]*/fd/[012]; true"
)
_HEADING = re.compile(r"(?:^|\n)==> (\d+/(?:stat|cmdline)) <==\n")
_LINK = re.compile(r" (\d+/fd/[012]) -> (.*)$", re.M)


async def tell_in_turn(container: Running) -> None:
    """Go on until this is cancelled. It returns only if it can tell nobody, as in an image with no shell."""
    stop = Stop()
    has_told = False
    pause = _FIRST_PAUSE
    while True:
        processes = parse_processes(await run_beside(container, ["sh", "-c", _LOOK]) or "")
        if not (processes or has_told):
            return
        signals = Signals()
        if processes and not stop.is_waiting([each.pid for each in processes], time.monotonic()):
            signals = stop.next_signals(processes)
        if signals.pause or signals.tell:
            was_sent = await _send(container, signals)
            if not (was_sent or has_told):
                return
            has_told = has_told or bool(signals.tell)
            pause = _FIRST_PAUSE
        if not signals.pause:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)


async def _send(container: Running, signals: Signals) -> bool:
    def kill(name: str, pids: Sequence[int]) -> str:
        return f"kill -{name} {' '.join(map(str, pids))}; " if pids else ""

    script = kill("STOP", signals.pause) + kill("TERM", signals.tell)
    script += kill("HUP", signals.hang_up) + kill("CONT", signals.tell)
    return await run_beside(container, ["sh", "-c", f"{script}true"]) is not None


def parse_processes(text: str) -> list[Process]:
    """Read what the look printed. Docker's init is left out, and so is whatever `exec` has started."""
    contents, _, listing = text.rpartition(_END_OF_FILES)
    parts = _HEADING.split(contents)[1:]
    files = dict(zip(parts[::2], map(os.fsencode, parts[1::2]), strict=True))
    links = dict(_LINK.findall(listing))
    found = []
    for pid in {int(name.partition("/")[0]) for name in files}:
        streams = [links.get(f"{pid}/fd/{number}", "") for number in range(3)]
        stat = files.get(f"{pid}/stat", b"")
        command = files.get(f"{pid}/cmdline", b"")
        if process := described(pid, stat, command, streams):
            found.append(process)
    return _below_init(found)


def _below_init(processes: list[Process]) -> list[Process]:
    family: list[Process] = []
    parents = {_INIT}
    while parents:
        children = [process for process in processes if process.parent in parents]
        family += children
        parents = {child.pid for child in children}
    return family
