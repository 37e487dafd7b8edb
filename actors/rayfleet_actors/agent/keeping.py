"""Keeps a failed attempt open to `exec`, for as long as its `keep_on_failure` says."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from rayfleet.errors import FleetError
from rayfleet_actors.agent.launchers.launcher import Exit, Job, Running
from rayfleet_actors.agent.records import Kept
from rayfleet_actors.agent.supervisor.clocks import monotonic_of, stamp
from rayfleet_actors.agent.supervisor.folders import add_to_record
from rayfleet_actors.protocol.masking import masked
from rayfleet_actors.protocol.messages import AttemptStatus, Outcome
from rayfleet_actors.waiting import cancel_all, first_of, happened

_log = logging.getLogger(__name__)
# Not `timeout`, which bounds what an action costs, nor what its node is to blame for.
_WORTH_A_LOOK: tuple[Outcome, ...] = ("exited", "gpu_out_of_memory", "out_of_memory", "overrun", "unhealthy")
_Look = Callable[[Running], Awaitable[None]]  # at what is being written, just before KILL


class Keepable(Protocol):
    """An attempt, as its keeper sees it."""

    folder: str
    status: AttemptStatus
    running: Running | None

    def update(self, **changes: Any) -> None: ...

    def notice(self, text: str) -> None: ...


class Keeper:
    def __init__(self, attempt: Keepable) -> None:
        self._attempt = attempt
        self._released = asyncio.Event()
        self.kept: Kept | None = None

    def wants(self, job: Job, end: Exit) -> bool:
        """Whether an attempt that has ended in this way is to be kept."""
        launch = job.launch
        has_failed = end.outcome in _WORTH_A_LOOK and (end.outcome, end.code) != ("exited", 0)
        is_replaced = launch.replica or launch.worker_of is not None
        is_asked_for = bool(launch.spec.keep_on_failure) and not self._released.is_set()
        return is_asked_for and has_failed and not is_replaced

    def release(self) -> None:
        self._released.set()

    def begin(self, job: Job, end: Exit, may_save_again: bool) -> None:
        """Record the failure, after which a later agent goes straight to `hold`."""
        seconds = job.launch.spec.keep_on_failure or 0
        self.kept = Kept(
            until=time.time() + seconds,
            until_stamp=stamp(time.monotonic() + seconds),
            started_at=self._attempt.status.started_at,
            outcome=end.outcome,
            reason=end.reason and masked(end.reason, job.secret_values),
            code=end.code,
            wanted_mib=end.wanted_mib,
            may_save_again=may_save_again,
        )
        add_to_record(self._attempt.folder, kept=vars(self.kept), facts=job.facts)  # its end adds to them

    @property
    def failure(self) -> Exit:
        assert self.kept
        return Exit(self.kept.code, self.kept.outcome, self.kept.reason, wanted_mib=self.kept.wanted_mib)

    async def hold(self, reopen: Callable[[], Awaitable[Running]], last_look: _Look) -> Exit:
        """Return once the time is up or it is released, and all that was started in it is gone."""
        assert self.kept
        try:
            return await self._hold(await reopen(), self.kept, last_look)
        except Exception as error:  # whatever it is, the failure must still be told
            if not isinstance(error, FleetError | OSError):
                _log.exception("An attempt could not be kept open")
            self._attempt.notice(f"it could not be kept open: {error}")
            return Exit(None)  # at no known time, so its folders may be gone

    async def _hold(self, idle: Running, kept: Kept, last_look: _Look) -> Exit:
        self._attempt.running = idle
        self._attempt.update(
            kept_until=kept.until,
            outcome=kept.outcome,
            reason=kept.reason,
            exit_code=kept.code,
            wanted_mib=kept.wanted_mib,
            container=idle.container and idle.container.id,
            healthy=None,
        )
        ending = asyncio.create_task(idle.wait())
        try:
            left = monotonic_of(kept.until, kept.until_stamp) - time.monotonic()
            await first_of(happened(self._released, max(left, 0)), asyncio.wait([ending]))
            if ending.done():
                self._attempt.notice("it was not kept to the end, as the process that held it open has ended")
            else:
                await last_look(idle)
                idle.end(0)
            return Exit(None, at=(await ending).at)
        finally:
            self._attempt.running = None
            self._attempt.update(kept_until=None)
            await cancel_all([ending])
