"""All the saving of one attempt, as its life calls for it."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Protocol

from rayfleet.specs.units import format_bytes
from rayfleet.storage.manifests import Manifest
from rayfleet.storage.snapshots import WORKING_FOLDER
from rayfleet.storage.transfers import Progress
from rayfleet_actors.agent.endings import came_after
from rayfleet_actors.agent.launchers.launcher import Exit, Job, Running
from rayfleet_actors.agent.records import Ending
from rayfleet_actors.agent.saving.at_the_end import AtTheEnd, Saved
from rayfleet_actors.agent.saving.interrupted import End
from rayfleet_actors.agent.saving.listing import inner, is_within, list_outputs
from rayfleet_actors.agent.saving.quiet import Settling, Watcher
from rayfleet_actors.agent.saving.sending import Sender, Uplink
from rayfleet_actors.agent.saving.state import State
from rayfleet_actors.agent.saving.while_running import CLOCK_STEP, WhileRunning
from rayfleet_actors.agent.saving.writers import Writers
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.workspace.patterns import Patterns

FindWriters = Callable[[Job, Running], Awaitable[Writers | None]]

_CLOCK_OF_FILES = 5  # CLOCK_REALTIME_COARSE, which Python does not name
_MOST_MILLISECONDS = 20  # two of the longest ticks
_LONGEST_LOOK = 2.0  # for which a signal is held back
_SIGNALLED = range(129, 193)
_KILLED = 137


class Status(Protocol):
    """Where people learn how the saving goes."""

    def update(self, **changes: object) -> None: ...

    def replace_notice(self, old: str | None, new: str | None) -> None: ...


async def _next_tick() -> None:
    """Wait until the clock of files has passed this moment, which takes a tick of the kernel's."""
    now = time.time_ns()
    for _ in range(_MOST_MILLISECONDS):  # the clock may be set back meanwhile
        if time.clock_gettime_ns(_CLOCK_OF_FILES) > now:
            return
        await asyncio.sleep(0.001)


class Saver:
    def __init__(
        self,
        job: Job,
        folder: str,
        status: Status,
        uplink: Uplink,
        find_writers: FindWriters,
        keep_for: float,
    ) -> None:
        self._job = job
        self._folder = folder
        self._status = status
        self._find_writers = find_writers
        self._sender = Sender(job, folder, uplink, self._show_progress)
        self._warning: str | None = None
        self._reason: str | None = None  # what is shown while no upload is under way
        self._is_showing_progress = False
        watcher = Watcher(Settling.for_sync(job.launch.spec.sync))
        self._running = WhileRunning(self._sender, watcher, lambda each: find_writers(job, each), self._warn)
        self._end = AtTheEnd(self._sender, watcher, keep_for, self._show_wait)
        self.checkpoint = self._running.checkpoint
        self.keep_saving = self._running.run
        self.release = self._end.release

    async def begin(self) -> None:
        """Note how the folders are, just before the attempt starts."""
        job = self._job
        launch = job.launch
        restored = job.restored if launch.snapshot and not launch.snapshot.unasked else None
        if restored or launch.spec.outputs:
            work = job.working_folder
            self._sender.note(
                patterns=[*launch.spec.outputs, *_unnamed(restored, Patterns(launch.spec.outputs))],
                inputs=list(launch.spec.inputs),
                working_folder=work and os.path.relpath(work, job.workspace.work),
                restored=restored is not None,
                taken_at=launch.snapshot.taken_at if launch.snapshot and restored else 0,
            )
        if restored:
            await asyncio.sleep(CLOCK_STEP)
            await on_own_thread(lambda _: self._sender.remember(restored, list_outputs(self._sender.folders)))
        elif launch.spec.code or job.restored:
            await _next_tick()  # so that the files that it was given are older than its start
        # Rounded as a file's time is, or a file that is written in this very tick could seem older.
        job.facts["began_at"] = time.clock_gettime_ns(_CLOCK_OF_FILES) / 1e9

    def resume(self) -> None:
        """Take over from an earlier agent."""
        state = State.load(self._folder)
        facts = self._job.facts
        is_of_first_release = "began_at" not in facts and ("workdir" in facts or "container" in facts)
        if is_of_first_release and self._job.launch.key.number > 1:
            state = replace(state, restored=True)  # it may have been, and did not note it
        self._sender.state = state
        if state.unsaved_until is not None:
            self._show_wait(state.unsaved_until, state.unsaved_reason)

    async def look_before_signal(self, running: Running) -> None:
        """Note what it is in the middle of writing, which cannot be told once it is gone."""
        look = asyncio.ensure_future(self._find_writers(self._job, running))
        try:
            await asyncio.wait([look], timeout=_LONGEST_LOOK)
        finally:
            look.cancel()  # and not awaited: neither a look that hangs nor one that fails may delay a stop
        if look.done() and not look.cancelled() and not look.exception():
            self._sender.note(writers=look.result())

    @property
    def may_be_writing(self) -> bool:
        return not self._sender.folders.are_bare

    async def save_last(self, exit: Exit, ending: Ending | None) -> Saved:
        """Save what an ended attempt left. This returns once that is done, or has been given up."""
        self._running.refuse_requests()
        state = self._sender.state
        if state.unsaved_until is not None:
            self._show_wait(state.unsaved_until, state.unsaved_reason)
        elif self.may_be_writing:
            self._show_wait(None, "saving its outputs")
        end = replace(_end_of(exit, ending), writers=state.writers)
        saved = await self._end.save(end)
        self._warn(None)
        return saved

    def _warn(self, text: str | None) -> None:
        self._status.replace_notice(self._warning, text)
        self._warning = text

    def _show_wait(self, deadline: float | None, reason: str | None) -> None:
        self._reason = reason
        self._status.update(unsaved_until=deadline, reason=reason)

    def _show_progress(self, progress: Progress | None) -> None:
        is_only_a_retry = self._sender.state.unsaved_until is not None and not (progress and progress.moved)
        if progress and not is_only_a_retry:
            self._is_showing_progress = True
            share = f"{format_bytes(progress.done)} of {format_bytes(progress.total)}"
            self._status.update(reason=f"saving its outputs: {share}")
        elif self._is_showing_progress:
            self._is_showing_progress = False
            self._status.update(reason=self._reason)


def _unnamed(restored: Manifest | None, patterns: Patterns) -> list[str]:
    """Name what `resume_from` brought that `outputs` does not name. It is kept too, as a retry needs it."""
    entries = (entry for entry in (restored.entries if restored else ()) if entry.kind != "folder")
    names = (inner(entry.path) for entry in entries if is_within(entry.path, WORKING_FOLDER))
    return sorted({name.partition("/")[0] for name in names if not patterns.matches(name)})


def _end_of(exit: Exit, ending: Ending | None) -> End:
    """Tell from a launcher's account of an exit how much say the program had in it."""
    if exit.code is None or exit.code == _KILLED or exit.outcome == "out_of_memory":
        return End("kill", exit.at)
    if ending and came_after(exit, ending):
        # A shell's own code says nothing of its children, which may have lasted until the KILL.
        ran_out = exit.at is not None and exit.at >= ending.ordered_at + ending.grace
        return End("kill" if ran_out else "term", exit.at, ending.ordered_at)
    if exit.code in _SIGNALLED:
        return End("kill", exit.at)
    return End("failure" if exit.code else "success", exit.at)
