"""Decides which of an attempt's processes get TERM, and when. It reads no clock and does no I/O.

A program is a process that handles TERM, and that is not only there to run another. The programs are told
first, and nothing else is touched until they have ended: not their workers, nor what reads their output. The
wrappers above them are paused meanwhile, so that none goes on to its next command or ends a container. Then
the same is done with whatever is left, and once there is no program, everything is told.

An interactive shell takes no notice of TERM. It is never a program, and is told by a hang-up.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from rayfleet_actors.agent.supervisor.processes import Process

AFTERMATH_SECONDS = 2.0  # for a `tee` to write the last lines, or a launcher to pass the exit code on
TOLD_LAST = "--rayfleet-told-last"  # an argument of what the program needs to the end, as it does its Ray
_SHELLS = {"sh", "ash", "dash", "bash", "ksh", "mksh", "zsh"}
_INTERACTIVE_SHELLS = _SHELLS | {"fish", "csh", "tcsh"}
# These handle TERM only to pass it on, and their arguments need not show what they run.
_RUNNERS = _SHELLS | {"make", "gmake", "timeout", "tini", "dumb-init", "uv"}


class Signals(NamedTuple):
    pause: Sequence[int] = ()  # STOP. Nobody is told before another look, as these may just have forked.
    tell: Sequence[int] = ()  # TERM in this order, and then CONT
    hang_up: Sequence[int] = ()  # those of `tell` that also get HUP, before their CONT


class Stop:
    """One attempt's stop, up to its KILL. No process is told twice."""

    def __init__(self) -> None:
        self._at_first: set[int] | None = None  # what is started later cannot hold up the others
        self._told: set[int] = set()
        self._paused: set[int] = set()
        self._programs: set[int] = set()
        self._followers: set[int] = set()  # they should end by themselves once the programs have
        self._programs_ended_at: float | None = None

    def is_waiting(self, alive: Collection[int], now: float) -> bool:
        """Whether nothing is to be sent for now."""
        if not self._programs.isdisjoint(alive):
            return True
        if self._programs_ended_at is None:
            self._programs_ended_at = now
        is_early = now - self._programs_ended_at < AFTERMATH_SECONDS
        return is_early and not self._followers.isdisjoint(alive)

    def next_signals(self, processes: Iterable[Process]) -> Signals:
        """Say what to send, whenever it is not waiting."""
        tree = _Tree(processes)
        if self._at_first is None:
            self._at_first = set(tree.processes)
        untold = (tree.processes.keys() - tree.waiting_for_the_rest()) - self._told
        handlers = {pid for pid in untold & self._at_first if tree.processes[pid].handles_term}
        handlers -= tree.interactive_shells
        readers = tree.readers_of(tree.programs_among(handlers))
        programs = tree.programs_among(handlers - readers)
        if not programs:
            return self._tell(tree, untold)

        wrappers = {above for pid in programs for above in tree.ancestors[pid]}
        shells = {pid for pid in programs if _name(tree.processes[pid]) in _SHELLS}
        to_pause = (shells | set(filter(tree.can_pause, wrappers))) - self._paused
        if to_pause:
            self._paused |= to_pause
            return Signals(pause=tree.from_the_top(to_pause))

        self._programs = programs
        self._programs_ended_at = None
        self._followers = readers | ((wrappers & handlers) - self._paused)
        # A shell runs its trap only once its command has ended. One that wrapped a program is done with.
        in_the_way = tree.foreground_of(shells) | (self._paused - wrappers)
        return self._tell(tree, programs | ((in_the_way & untold) - readers))

    def _tell(self, tree: "_Tree", pids: set[int]) -> Signals:
        self._told |= pids
        return Signals(tell=tree.from_the_top(pids), hang_up=sorted(pids & tree.interactive_shells))


class _Tree:
    def __init__(self, processes: Iterable[Process]) -> None:
        self.processes = {process.pid: process for process in processes}
        self.ancestors = {pid: self._above(pid) for pid in self.processes}  # the nearest first
        self.interactive_shells = {pid for pid, process in self.processes.items() if _is_interactive(process)}

    def _above(self, pid: int) -> list[int]:
        found: dict[int, None] = {}
        parent = self.processes[pid].parent
        while parent in self.processes and parent not in found:  # a reused id could make a circle
            found[parent] = None
            parent = self.processes[parent].parent
        return list(found)

    def from_the_top(self, pids: Iterable[int]) -> list[int]:
        return sorted(pids, key=lambda pid: (len(self.ancestors[pid]), pid))

    def waiting_for_the_rest(self) -> set[int]:
        """Find what is told last, with all below it, unless nothing else is left."""
        marked = {pid for pid, process in self.processes.items() if process.words[-1] == TOLD_LAST}
        last = {pid for pid, above in self.ancestors.items() if pid in marked or marked.intersection(above)}
        return last if len(last) < len(self.processes) else set()

    def programs_among(self, handlers: set[int]) -> set[int]:
        independent = {pid for pid in handlers if not self._is_helper(pid, handlers)}
        return independent - {above for pid in independent for above in self.ancestors[pid]}

    def _is_helper(self, pid: int, handlers: set[int]) -> bool:
        """Whether it works for a handler above it, which is more than its launcher."""
        between = {_subject(self.processes[pid])}
        for above in self.ancestors[pid]:
            process = self.processes[above]
            if above in handlers and not _launches(process, between):
                return True
            between.add(_subject(process))
        return False

    def readers_of(self, writers: set[int]) -> set[int]:
        """Find what comes after these processes in a pipeline."""
        readers: set[int] = set()
        while writers:
            outputs = {output for pid in writers for output in self.processes[pid].outputs}
            pipes = {output for output in outputs if output.startswith("pipe:")}
            writers = {pid for pid, process in self.processes.items() if process.input in pipes} - readers
            readers |= writers
        return readers

    def can_pause(self, pid: int) -> bool:
        """Whether a wrapper's children can do without it. Those of torchrun cannot: it is their store."""
        wrapper = self.processes[pid]
        if _name(wrapper) in _RUNNERS or pid in self.interactive_shells:
            return True
        children = (process for process in self.processes.values() if process.parent == pid)
        redirected = {output for child in children for output in child.outputs} - set(wrapper.outputs)
        is_relaying = any(output.startswith(("pipe:", "socket:", "/dev/pts/")) for output in redirected)
        return not (wrapper.handles_term or is_relaying)

    def foreground_of(self, shells: set[int]) -> set[int]:
        """Find the shells' commands. In one that is in the background itself, all of them look alike."""
        return {
            pid
            for pid, process in self.processes.items()
            for shell in shells.intersection(self.ancestors[pid])
            if self.processes[shell].ignores_interrupt or not process.ignores_interrupt
        }


def _plain_words(process: Process) -> list[str]:
    program, *arguments = process.words
    operands = [word for word in arguments if not word.startswith("-")]
    return [os.path.basename(word) for word in (program, *operands)]


def _name(process: Process) -> str:
    return os.path.basename(process.words[0]).removeprefix("-")  # as a login shell is named


def _is_interactive(process: Process) -> bool:
    """Whether it is a shell that controls the jobs of a terminal."""
    is_on_a_terminal = process.input.startswith("/dev/pts/")
    return _name(process) in _INTERACTIVE_SHELLS and is_on_a_terminal and process.ignores_suspend


def _subject(process: Process) -> str:
    """Name what a process runs: its first operand, as an interpreter's script, or else itself."""
    return _plain_words(process)[:2][-1]


def _launches(process: Process, subjects: set[str]) -> bool:
    """Whether it was started in order to run one of these, as `torchrun train.py` was for train.py."""
    if _name(process) in _RUNNERS:
        return True
    others = subjects - {_subject(process)}  # a forked worker has its parent's command line
    return not others.isdisjoint(_plain_words(process)[2:])
