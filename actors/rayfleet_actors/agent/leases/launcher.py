"""The launcher of leases. It starts nothing: it makes the variables with which Ray's workers are started."""

import asyncio
import os
import signal
import time
from collections.abc import Mapping
from typing import Any

from rayfleet.errors import Conflict
from rayfleet.protocol.terminals import Terminal
from rayfleet_actors.agent.launchers.launcher import Command, Exit, Job, Limits, Running
from rayfleet_actors.agent.leases import members
from rayfleet_actors.agent.leases.keeper import Keeper
from rayfleet_actors.agent.limiter import driver_cgroups
from rayfleet_actors.agent.supervisor import protocol
from rayfleet_actors.agent.supervisor.family import signal_all
from rayfleet_actors.agent.supervisor.folders import begin_record, read_record
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.tracker import Container

_LONGEST_GRACE = 5.0  # its owner waits in `release()`
_LOOK_SECONDS = 0.05


class LeaseLauncher:
    def __init__(self, keeper: Keeper, supervision: Supervision, limiter: Limits) -> None:
        self._keeper = keeper
        self._supervision = supervision
        self._limiter = limiter

    async def choose_working_folder(self, job: Job) -> None:
        job.facts["workdir"] = "/"  # Ray chooses the real one

    async def prepare(self, job: Job) -> None:
        job.env = {"CUDA_VISIBLE_DEVICES": ",".join(piece["uuid"] for piece in job.launch.slices)}
        await self._limiter.prepare(job, under=os.environ)  # the agent is a worker of the same raylet
        job.env.pop("RAYFLEET_PYTHONPATH_WAS_EMPTY", None)  # it is for scripts, and Ray adds to the path too
        job.env["RAYFLEET_LEASE_FILE"] = str(self._keeper.register.file_of(job.launch.key.action))
        job.facts["lease_variables"] = job.env

    async def start(self, job: Job, record: dict[str, Any]) -> Running:
        started_at = time.time()
        begin_record(self._folder_of(job), record | {"started_at": started_at})
        self._open(job)
        return _Lease(job, self._keeper, self._supervision, started_at)

    async def find(self, job: Job, started_at: float | None) -> Running:
        id = job.launch.key.action
        is_ending = "ending" in read_record(self._folder_of(job))
        if not (is_ending or self._keeper.register.file_of(id).exists()):
            self._open(job)
        return _Lease(job, self._keeper, self._supervision, started_at)

    def _open(self, job: Job) -> None:
        id = job.launch.key.action
        self._keeper.register.open(id, self._keeper.tag_of(id), job.facts.get("cgroup", ""))

    def _folder_of(self, job: Job) -> str:
        return self._supervision.folder.attempt(job.name)


class _Lease:
    """Implements `Running`. It lasts until it is told to end, whether or not anything runs in it."""

    container: Container | None = None
    terminal = None

    def __init__(self, job: Job, keeper: Keeper, supervision: Supervision, started_at: float | None) -> None:
        self._job = job
        self._id = job.launch.key.action
        self._keeper = keeper
        self._supervision = supervision
        self._grace: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._signalled: set[int] = set()
        self.tag: int | None = keeper.tag_of(self._id)
        self.started_at = started_at
        keeper.add(job)

    def end(self, grace: float) -> None:
        if not self._grace.done():
            self._grace.set_result(min(grace, _LONGEST_GRACE))

    async def wait(self) -> Exit:
        """Wait for the order to end, and then until the slice is free.

        A lease that is given back loses only the processes that hold a card, as Ray may have put other work
        on the rest. One that the node has stopped, as for an overrun, loses all.
        """
        grace = await self._grace
        self._keeper.register.close(self._id)
        outcome, *_ = read_record(self._supervision.folder.attempt(self._job.name)).get("ending", ["stopped"])
        is_given_back = outcome == "stopped"
        await self._signal_until_gone(signal.SIGTERM, grace, is_given_back)
        stuck = await self._signal_until_gone(signal.SIGKILL, protocol.KILL_PATIENCE, is_given_back)
        self._keeper.drop(self._id)
        if stuck:
            self._job.notice(f"its process {stuck[0]} survived KILL, so its node takes no more work")
            self._supervision.faults.note(f"process {stuck[0]} of {self._id}", stuck)
        elif "cgroup" in self._job.facts:
            await on_own_thread(lambda _: self._empty_cgroup())
        if is_given_back and self._signalled:
            self._job.notice(f"the node ended {len(self._signalled)} of its processes, for holding a card")
        return Exit(None)

    async def _signal_until_gone(self, number: int, patience: float, only_on_cards: bool) -> list[int]:
        """Signal each process once, and wait for them all. Returns those that are left."""
        deadline = time.monotonic() + patience
        told: set[int] = set()
        refused: set[int] = set()  # another user's
        while True:
            found = await on_own_thread(lambda _: self._to_end(only_on_cards))
            refused.update(signal_all(found - told, number))
            told |= found
            self._signalled |= found - refused
            left = sorted(found - refused)
            if not left or time.monotonic() >= deadline:
                return left
            await asyncio.sleep(_LOOK_SECONDS)

    def _to_end(self, only_on_cards: bool) -> set[int]:
        family = self._family()
        if only_on_cards:  # one that is on its way out has closed its files, but not yet freed the card
            return self._keeper.holding_a_card(family) | self._signalled.intersection(family)
        return set(family)

    def _family(self) -> list[int]:
        return self._keeper.families([self._job]).get(self._keeper.tag_of(self._id), [])

    def _empty_cgroup(self) -> None:
        """Return the processes that live on to where Ray has its own, so that the limit can be taken down."""
        for pid in self._family():
            members.move(pid, driver_cgroups.own_cgroup())

    async def exec(
        self, command: list[str], terminal: Terminal | None = None, env: Mapping[str, str] | None = None
    ) -> Command:
        raise Conflict(f"{self._id} is a lease, which runs no command.")

    async def reopen(self) -> Running:
        raise Conflict(f"{self._id} is a lease, which leaves nothing to look at.")

    async def address(self, port: int) -> tuple[str, int]:
        raise Conflict(f"{self._id} is a lease, which has no ports.")
