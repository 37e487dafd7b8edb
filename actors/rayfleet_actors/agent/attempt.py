"""The life of one attempt, from its order to its end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from rayfleet.errors import FleetError
from rayfleet.protocol.views import Usage
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.units import format_seconds
from rayfleet_actors.agent import records
from rayfleet_actors.agent.endings import explain
from rayfleet_actors.agent.errors import blames_the_node
from rayfleet_actors.agent.health import until_unhealthy
from rayfleet_actors.agent.launchers.command import expanded
from rayfleet_actors.agent.launchers.launcher import Exit, Job, Launcher, Running
from rayfleet_actors.agent.launchers.ports import Ports
from rayfleet_actors.agent.node_launchers import NodeLaunchers
from rayfleet_actors.agent.preparation import Preparation
from rayfleet_actors.agent.records import AttemptRecord, Ending
from rayfleet_actors.agent.saving.saver import Saver
from rayfleet_actors.agent.saving.sending import Uplink
from rayfleet_actors.agent.supervisor.folders import NodeFolder, add_to_record, attempt_name
from rayfleet_actors.agent.supervisor.logs import log_size
from rayfleet_actors.agent.workspace.workspaces import Workspace, Workspaces
from rayfleet_actors.protocol.masking import masked
from rayfleet_actors.protocol.messages import AgentConfig, AttemptKey, AttemptStatus, Head, Launch, Outcome

_log = logging.getLogger(__name__)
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
    preparation: Preparation
    ports: Ports
    launchers: NodeLaunchers
    own_env: Callable[[str], dict[str, str]]
    containers_in_use: Callable[[], set[str]]
    changed: Callable[["Attempt", bool], None]  # and whether its status did, or only its log
    uplink: Uplink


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
        self._was_signalled = False  # by an earlier agent
        self._saver: Saver | None = None
        self._guards: list[asyncio.Task[None]] = []  # they last while its processes do

    @property
    def keepsake(self) -> str | None:
        return self.job.launch.keepsake if self.job else None

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._node.changed(self, True)

    def notice(self, text: str) -> None:
        text = self._masked(text)  # it may name the attempt's files
        if text not in self.status.notices:
            self.update(notices=[*self.status.notices, text][-_MOST_NOTICES:])

    def replace_notice(self, old: str | None, new: str | None) -> None:
        if old == new:
            return
        withdrawn = old and self._masked(old)
        self.update(notices=[text for text in self.status.notices if text != withdrawn])
        if new:
            self.notice(new)

    def _masked(self, text: str) -> str:
        return masked(text, self.job.secret_values if self.job else ())

    async def checkpoint(self) -> None:
        """Save its outputs now. Raises a FleetError with the cause if that cannot be done."""
        await self._saving.checkpoint()

    def release_outputs(self, by: str) -> None:
        """Have it end even if its last outputs cannot be saved."""
        if self._saver:
            self._saver.release(by)

    def remember_figures(self, peak: Usage) -> None:
        records.save_figures(self.folder, records.Figures(peak, self.status.progress))

    def launch(self, launch: Launch) -> None:
        self.job = self._job(launch, self._node.workspaces.new(self.name))
        self.task = asyncio.create_task(self._live(self._start, may_have_run=False))

    def resume(self, record: AttemptRecord) -> None:
        """Take over from an earlier agent."""
        job = self.job = self._job(record.launch(self.key), Workspace(record.workspace))
        job.facts = record.facts
        job.ports = record.ports
        self._ending = record.ending
        self._was_signalled = record.ending is not None
        self._on_log(log_size(self.folder))
        if record.ended:
            self.status = replace(record.ended, key=self.key)
            return
        self._node.ports.take(self.name, job.ports)
        figures = records.load_figures(self.folder)
        self.update(peak=figures.peak, progress=figures.progress)
        self._saving.resume()

        async def find() -> Running:
            launcher = await self._node.launchers.launcher_for(record.spec)
            return await launcher.find(job, record.started_at)

        self.task = asyncio.create_task(self._live(find, may_have_run=True))

    def give_up(self, problem: str) -> None:
        """End an attempt whose record cannot be read, save its outputs, and report it as lost."""
        unknown = Launch(self.key, ActionSpec(), slices=[], cpus=0)
        self.job = self._job(unknown, self._node.workspaces.find(self.name))
        self._ending = Ending("lost", f"its record on the node cannot be read ({problem})")
        self._on_log(log_size(self.folder))
        self._saving.resume()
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
            self._begin_ending(self.running)
        elif self._preparing and self.task:
            self.task.cancel()

    def _begin_ending(self, running: Running) -> None:
        if self._saving.may_be_writing and not self._was_signalled:
            self._guards.append(asyncio.create_task(self._look_and_signal(running)))
        else:
            self._signal(running)

    async def _look_and_signal(self, running: Running) -> None:
        add_to_record(self.folder, ending=self._ending)
        await self._saving.look_before_signal(running)
        assert self._ending
        self._ending = self._ending._replace(ordered_at=time.time())  # the look takes none of its grace
        self._signal(running)

    def _signal(self, running: Running) -> None:
        assert self._ending
        add_to_record(self.folder, ending=self._ending)
        running.end(max(0.0, self._ending.ordered_at + self._ending.grace - time.time()))

    def _job(self, launch: Launch, workspace: Workspace) -> Job:
        def say(text: str) -> None:
            self.update(reason=masked(text, launch.secrets.values()))

        facts = {"secrets": [*launch.secrets, "RAYFLEET_PROGRESS_TOKEN"]}
        job = Job(self.name, launch, workspace, self._on_log, say, self.notice, facts=facts)
        node = self._node
        keep_for = node.config.settings.retention.unsaved
        self._saver = Saver(job, self.folder, self, node.uplink, node.launchers.find_writers, keep_for)
        return job

    @property
    def _saving(self) -> Saver:
        assert self._saver  # it has one as soon as it has a job
        return self._saver

    def _on_log(self, size: int) -> None:
        if size > self.log_size:
            self.log_size = size
            self._node.changed(self, False)

    async def _live(self, begin: Callable[[], Awaitable[Running | None]], may_have_run: bool) -> None:
        assert self.job
        running = None
        try:
            running = await begin()
            end = await self._watch(running) if running else Exit(None)
        except Exception as error:
            if not isinstance(error, FleetError | OSError):
                _log.exception("Attempt %s failed", self.name)
            outcome: Outcome = "node_fault" if blames_the_node(error) else "launch_failed"
            end = Exit(None, "lost" if running else outcome, str(error) or type(error).__name__)
        if running:
            may_have_run = running.started_at is not None or end.outcome == "lost"
            await self._node.launchers.end_children(self.job.known_as)
        ordered = self._ending
        told = explain(end, ordered, self.job, self.folder)
        self._ending = ordered or Ending(told.outcome, told.reason)
        if may_have_run:
            told = await self._save_outputs(end, ordered, told)
        await self._node.preparation.finish(self.job)
        self._report(told)
        add_to_record(self.folder, ended=vars(self.status))

    async def _salvage(self, job: Job, end: Exit) -> None:
        """End the attempt and save its outputs. Its record is left alone, as its format is not known."""
        await self._node.launchers.end_unrecorded(job, self._node.containers_in_use)
        await self._node.launchers.end_children(job.known_as)
        await self._save_outputs(end, None, end)
        await self._node.preparation.finish(job)
        self._report(end)

    def _report(self, end: Exit) -> None:
        self._node.ports.release(self.name)
        self.update(
            phase="ended",
            outcome=end.outcome,
            reason=end.reason and self._masked(end.reason)[:_LONGEST_REASON],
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
        launcher = await node.launchers.launcher_for(job.launch.spec)
        job.ports = node.ports.assign(self.name, job.launch)
        job.env = node.own_env(self.name)
        await node.preparation.prepare(job, launcher)
        await self._saving.begin()
        return launcher

    async def _watch(self, running: Running) -> Exit:
        assert self.job
        if running.started_at is None:
            return await running.wait()
        spec = self.job.launch.spec
        self.running = running
        self.update(
            phase="running",
            reason=self.status.reason if self.status.unsaved_until else None,  # as an earlier agent left it
            started_at=running.started_at,
            container=running.container and running.container.id,
            ports=[self._node.ports.view(binding) for binding in self.job.ports],
        )
        if self._ending:
            self._begin_ending(running)
        self._guards.append(asyncio.create_task(self._saving.keep_saving(running)))
        if spec.timeout:
            self._guards.append(asyncio.create_task(self._time_out(running.started_at, spec.timeout)))
        if spec.health_check:
            self._guards.append(asyncio.create_task(self._check_health(running, spec)))
        try:
            return await running.wait()
        finally:
            self.running = None
            for guard in self._guards:
                guard.cancel()
            await asyncio.wait(self._guards)  # so that no earlier save overtakes the last

    async def _time_out(self, started_at: float, timeout: float) -> None:
        await asyncio.sleep(started_at + timeout - time.time())
        self.end("timeout", f"it ran past its timeout of {format_seconds(timeout)}")

    async def _check_health(self, running: Running, spec: ActionSpec) -> None:
        def tell(healthy: bool) -> None:
            if healthy != self.status.healthy:
                self.update(healthy=healthy)

        check = spec.health_check
        assert check and self.job
        if check.command:
            check = check.model_copy(update={"command": expanded(check.command, self.job)})
        self.end("unhealthy", await until_unhealthy(check, running, tell))

    async def _save_outputs(self, end: Exit, ordered: Ending | None, told: Exit) -> Exit:
        """Save its last outputs, however long that takes. Returns the end to tell of, in place of `told`."""
        self.update(usage={}, used_by_card={})
        saved = await self._saving.save_last(end, ordered)
        self.update(outputs_lost=saved.is_incomplete)
        if saved.failure and (told.outcome, told.code) == ("exited", 0):
            return replace(told, outcome="launch_failed", reason=saved.failure)  # no success without results
        return told
