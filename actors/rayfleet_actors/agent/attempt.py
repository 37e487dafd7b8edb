"""The life of one attempt, from its order to its end."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from rayfleet.errors import FleetError
from rayfleet.protocol.views import Usage
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.units import format_seconds
from rayfleet_actors.agent import records
from rayfleet_actors.agent.health import until_unhealthy
from rayfleet_actors.agent.launchers.launcher import Exit, Job, Launcher, Running
from rayfleet_actors.agent.launchers.ports import Ports
from rayfleet_actors.agent.preparation import fill_workspace
from rayfleet_actors.agent.records import AttemptRecord, Ending
from rayfleet_actors.agent.supervisor.folders import NodeFolder, add_to_record, attempt_name
from rayfleet_actors.agent.supervisor.logs import log_size, masked, read_tail
from rayfleet_actors.agent.workspace import transfers
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.agent.workspace.workspaces import Workspace, Workspaces
from rayfleet_actors.protocol.messages import AgentConfig, AttemptKey, AttemptStatus, Head, Launch, Outcome

_log = logging.getLogger(__name__)
_GPU_FULL = re.compile(
    rb"CUDA (?:error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    rb"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor"
    rb"|cupy\.cuda\.memory\.OutOfMemoryError|cudaMalloc failed: out of memory"
)
_TAIL_BYTES = 16 * 1024
_MOST_NOTICES = 20
_LONGEST_REASON = 2000
_OVERRUN_GRACE = 5.0  # its neighbours are short of memory for as long as it stays


@dataclass(frozen=True)
class Surroundings:
    """What the attempts of a node share."""

    config: AgentConfig
    head: Head
    folder: NodeFolder
    workspaces: Workspaces
    cache: Cache
    ports: Ports
    launcher_for: Callable[[ActionSpec], Awaitable[Launcher]]
    own_env: Callable[[str], dict[str, str]]
    end_children: Callable[[str], Awaitable[None]]
    end_unrecorded: Callable[[Job], Awaitable[None]]
    changed: Callable[["Attempt", bool], None]  # and whether its status did, or only its log


class Attempt:
    def __init__(self, key: AttemptKey, node: Surroundings) -> None:
        self.key = key
        self.name = attempt_name(*key)
        self._node = node
        self.folder = node.folder.attempt(self.name)
        self.status = AttemptStatus(key, "starting")
        self.log_size = 0
        self.job: Job | None = None
        self.running: Running | None = None
        self.task: asyncio.Task[None] | None = None
        self._preparing = False
        self._ending: Ending | None = None

    @property
    def keepsake(self) -> str | None:
        return self.job.launch.keepsake if self.job else None

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._node.changed(self, True)

    def notice(self, text: str) -> None:
        if text not in self.status.notices:
            self.update(notices=[*self.status.notices, text][-_MOST_NOTICES:])

    def remember_figures(self, peak: Usage) -> None:
        records.save_figures(self.folder, records.Figures(peak, self.status.progress))

    def launch(self, launch: Launch) -> None:
        self.job = self._job(launch, self._node.workspaces.new(self.name))
        self.task = asyncio.create_task(self._live(self._start))

    def resume(self, record: AttemptRecord) -> None:
        """Take over from an earlier agent."""
        job = self.job = self._job(record.launch(self.key), Workspace(record.workspace))
        job.facts = record.facts
        job.ports = record.ports
        self._ending = record.ending
        self._on_log(log_size(self.folder))
        if record.ended:
            self.status = replace(record.ended, key=self.key)
            return
        self._node.ports.take(self.name, job.ports)
        figures = records.load_figures(self.folder)
        self.update(peak=figures.peak, progress=figures.progress)

        async def find() -> Running:
            launcher = await self._node.launcher_for(record.spec)
            return await launcher.find(job, record.started_at)

        self.task = asyncio.create_task(self._live(find))

    def give_up(self, problem: str) -> None:
        """End an attempt whose record cannot be read, save its outputs, and report it as lost."""
        unknown = Launch(self.key, ActionSpec(), slices=[], cpus=0)
        self.job = self._job(unknown, self._node.workspaces.find(self.name))
        self._ending = Ending("lost", f"its record on the node cannot be read ({problem})")
        self._on_log(log_size(self.folder))
        self.task = asyncio.create_task(self._salvage(self.job, Exit(None, "lost", self._ending.reason)))

    def end(self, outcome: Outcome, reason: str | None = None) -> None:
        """Have the attempt end with this outcome, unless an earlier cause has been given."""
        if self._ending or self.status.phase == "ended":
            return
        if self.job is None:
            self.update(phase="ended", outcome=outcome, reason=reason, ended_at=time.time())
            return
        grace = self.job.launch.spec.stop_grace
        if outcome == "overrun":
            grace = min(grace, _OVERRUN_GRACE)
        self._ending = Ending(outcome, reason, time.time(), grace)
        if self.running:
            self._signal(self.running)
        elif self._preparing and self.task:
            self.task.cancel()

    def _signal(self, running: Running) -> None:
        assert self._ending
        add_to_record(self.folder, ending=self._ending)
        running.end(max(0.0, self._ending.ordered_at + self._ending.grace - time.time()))

    def _job(self, launch: Launch, workspace: Workspace) -> Job:
        def say(text: str) -> None:
            self.update(reason=masked(text, launch.secrets.values()))

        facts = {"secrets": list(launch.secrets)}
        return Job(self.name, launch, workspace, self._on_log, say, self.notice, facts=facts)

    def _on_log(self, size: int) -> None:
        if size > self.log_size:
            self.log_size = size
            self._node.changed(self, False)

    async def _live(self, begin: Callable[[], Awaitable[Running | None]]) -> None:
        assert self.job
        running = None
        try:
            running = await begin()
            end = await self._watch(running) if running else Exit(None)
        except Exception as error:
            if not isinstance(error, FleetError | OSError):
                _log.exception("Attempt %s failed", self.name)
            end = Exit(None, "lost" if running else "launch_failed", str(error) or type(error).__name__)
        end = self._explain(end)
        self._ending = self._ending or Ending(end.outcome, end.reason)
        if running:
            await self._node.end_children(self.job.known_as)
            problem = await self._save_outputs()
            if problem and end.outcome == "exited" and end.code == 0:
                end = replace(end, outcome="launch_failed", reason=problem)  # no success without its results
        self._report(end)
        add_to_record(self.folder, ended=vars(self.status))

    async def _salvage(self, job: Job, end: Exit) -> None:
        """End the attempt and save its outputs. Its record is left alone, as its format is not known."""
        await self._node.end_unrecorded(job)
        await self._node.end_children(job.known_as)
        if await self._save_outputs():
            self.notice(f"its outputs stay on the node, in {job.workspace.set_outputs_aside()}")
        self._report(end)

    def _report(self, end: Exit) -> None:
        assert self.job
        self._node.ports.release(self.name)
        self.update(
            phase="ended",
            outcome=end.outcome,
            reason=end.reason and masked(end.reason, self.job.secret_values)[:_LONGEST_REASON],
            exit_code=end.code,
            ended_at=end.at or time.time(),
            usage={},
            used_by_card={},
        )

    async def _start(self) -> Running | None:
        job = self.job
        assert job and self.task
        if self._ending:
            return None
        self._preparing = True
        try:
            launcher = await self._prepare(job)
        except asyncio.CancelledError:
            if self._ending and self.task.uncancel() == 0:
                return None
            raise
        finally:
            self._preparing = False
        return await launcher.start(job, records.first_facts(job))

    async def _prepare(self, job: Job) -> Launcher:
        node = self._node
        launcher = await node.launcher_for(job.launch.spec)
        job.ports = node.ports.assign(self.name, job.launch)
        job.env = node.own_env(self.name)
        await fill_workspace(job, node.config, node.head, node.cache)
        await launcher.prepare(job)
        return launcher

    async def _watch(self, running: Running) -> Exit:
        assert self.job
        if running.started_at is None:
            return await running.wait()
        spec = self.job.launch.spec
        self.running = running
        self.update(
            phase="running",
            reason=None,
            started_at=running.started_at,
            container=running.container and running.container.id,
            ports=[self._node.ports.view(binding) for binding in self.job.ports],
        )
        if self._ending:
            self._signal(running)
        guards: list[asyncio.TimerHandle | asyncio.Task[None]] = []
        if spec.timeout:
            reason = f"it ran past its timeout of {format_seconds(spec.timeout)}"
            left = running.started_at + spec.timeout - time.time()
            guards.append(asyncio.get_running_loop().call_later(left, self.end, "timeout", reason))
        if spec.health_check:
            guards.append(asyncio.create_task(self._check_health(running, spec)))
        try:
            return await running.wait()
        finally:
            self.running = None
            for guard in guards:
                guard.cancel()

    async def _check_health(self, running: Running, spec: ActionSpec) -> None:
        def tell(healthy: bool) -> None:
            if healthy != self.status.healthy:
                self.update(healthy=healthy)

        assert spec.health_check
        self.end("unhealthy", await until_unhealthy(spec.health_check, running, tell))

    def _explain(self, end: Exit) -> Exit:
        assert self.job
        # It may have ended by itself before the order, while no agent was there to see it.
        if self._ending and (end.at is None or end.at >= self._ending.ordered_at):
            return replace(end, outcome=self._ending.outcome, reason=self._ending.reason)
        failed_on_a_card = end.outcome == "exited" and end.code and self.job.launch.slices
        if failed_on_a_card and _GPU_FULL.search(read_tail(self.folder, self.log_size, _TAIL_BYTES)):
            reason = "it ran out of GPU memory; raise gpu_memory, or set it to auto"
            return replace(end, outcome="gpu_out_of_memory", reason=reason)
        return end

    async def _save_outputs(self) -> str | None:
        """Send the outputs to the head. Returns the problem if that fails."""
        assert self.job
        folder = self.job.workspace.outputs
        try:
            if transfers.has_outputs(folder):
                self.update(reason="saving its outputs")
                if unread := await transfers.save_outputs(self._node.head, self.key, folder):
                    self.notice(f"{len(unread)} of its outputs could not be read, such as {unread[0]!r}")
        except Exception as error:
            problem = f"its outputs could not be saved: {error}"
            self.notice(problem)
            return problem
        return None
