"""The life of one attempt, from its order to its end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from rayfleet.errors import FleetError
from rayfleet.specs.action import ActionSpec
from rayfleet_actors.agent import records
from rayfleet_actors.agent.account import Account
from rayfleet_actors.agent.endings import explain
from rayfleet_actors.agent.guards import guards_of
from rayfleet_actors.agent.keeping import Keeper
from rayfleet_actors.agent.launchers.launcher import Exit, Job, Launcher, Running
from rayfleet_actors.agent.records import AttemptRecord, Ending
from rayfleet_actors.agent.saving.at_the_end import Saved
from rayfleet_actors.agent.saving.saver import Saver
from rayfleet_actors.agent.stopper import Stopper
from rayfleet_actors.agent.supervisor.clocks import Stamp
from rayfleet_actors.agent.supervisor.folders import add_to_record
from rayfleet_actors.agent.supervisor.logs import log_size
from rayfleet_actors.agent.surroundings import Surroundings
from rayfleet_actors.agent.workspace.workspaces import Workspace
from rayfleet_actors.protocol.masking import masked
from rayfleet_actors.protocol.messages import (
    KNOWN_EARLY,
    AttemptKey,
    Launch,
    Outcome,
)

_log = logging.getLogger(__name__)


class Attempt(Account):
    def __init__(self, key: AttemptKey, node: Surroundings) -> None:
        super().__init__(key, node.folder, node.changed)
        self._node = node
        self.running: Running | None = None  # after a failure, what keeps it open
        self.command_has_ended = False
        self.task: asyncio.Task[None] | None = None
        self._preparing = False
        self._had_room = False  # for the files that its start brings
        self._started: Stamp | None = None  # as an earlier agent recorded it
        self._stopper = Stopper(self.folder)
        self._keeper = Keeper(self)
        self._saver: Saver | None = None
        self._limit_notice: str | None = None
        self._guards: list[asyncio.Task[None]] = []  # they last while its processes do

    async def checkpoint(self) -> None:
        """Save its outputs now. Raises a FleetError with the cause if that cannot be done."""
        await self._saving.checkpoint()

    def release_outputs(self, by: str) -> None:
        """Have it end even if its last outputs cannot be saved."""
        if self._saver:
            self._saver.release(by)

    def note_limit(self) -> None:
        """Report what holds it to its slice, which is known for sure only once it uses its card."""
        assert self.job
        limit, notice = self._node.launchers.limiter.standing(self.job, self.status.peak)
        self.replace_notice(self._limit_notice, notice)
        self._limit_notice = notice
        if limit != self.status.gpu_limit:
            self.update(gpu_limit=limit)

    def launch(self, launch: Launch) -> None:
        self.job = self._job(launch, self._node.workspaces.new(self.name))
        self.task = asyncio.create_task(self._live(self._start, may_have_run=False))

    def resume(self, record: AttemptRecord) -> None:
        """Take over from an earlier agent."""
        job = self.job = self._job(record.launch(self.key), Workspace(record.workspace))
        job.facts = record.facts
        job.ports = record.ports
        self._started = record.started_stamp
        self._stopper.resume(record)
        self._on_log(log_size(self.folder))
        if record.ended:
            self.status = replace(record.ended, key=self.key)
            self.command_has_ended = True
            return
        self._node.ports.take(self.name, job.ports)
        self._node.launchers.limiter.resume(job)
        figures = records.load_figures(self.folder)
        self.update(peak=figures.peak, progress=figures.progress)
        self._saving.resume()

        async def find() -> Running:
            launcher = await self._node.launchers.launcher_for(job.launch)
            return await launcher.find(job, record.started_at)

        self._keeper.kept = record.kept
        life = self._stay_kept(find) if record.kept else self._live(find, may_have_run=True)
        self.task = asyncio.create_task(life)

    def give_up(self, problem: str) -> None:
        """End an attempt whose record cannot be read, save its outputs, and report it as lost."""
        unknown = Launch(self.key, ActionSpec(), slices=[], cpus=0)
        self.job = self._job(unknown, self._node.workspaces.find(self.name))
        reason = f"its record on the node cannot be read ({problem})"
        self._stopper.order("lost", reason)
        self._on_log(log_size(self.folder))
        self._saving.resume()
        self.task = asyncio.create_task(self._salvage(self.job, Exit(None, "lost", reason)))

    def end(self, outcome: Outcome, reason: str | None = None) -> None:
        """Have the attempt end with this outcome, unless an earlier cause has been given."""
        if outcome == "stopped" or self._keeper.kept:
            self._keeper.release()
        if self._stopper.ending or self._keeper.kept or self.status.phase == "ended":
            return
        if self.job is None:
            self.update(phase="ended", outcome=outcome, reason=reason, ended_at=time.time())
            return
        self._stopper.order(outcome, reason, self.job.launch.spec.stop_grace)
        self._foretell(outcome, reason)
        if self.running:
            self._begin_ending(self.running)
        elif self._preparing and self.task:
            self.task.cancel()

    def _foretell(self, outcome: Outcome, reason: str | None) -> None:
        if outcome in KNOWN_EARLY:
            self.update(outcome=outcome, reason=self._shown(reason))

    def _begin_ending(self, running: Running) -> None:
        if self._saving.may_be_writing and not self._stopper.was_signalled:
            signalling = self._stopper.look_and_signal(running, self._saving.look_before_signal)
            self._guards.append(asyncio.create_task(signalling))
        else:
            self._stopper.signal(running)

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

    async def _live(self, begin: Callable[[], Awaitable[Running | None]], may_have_run: bool) -> None:
        assert self.job
        running = None
        try:
            running = await begin()
            end = await self._watch(running) if running else Exit(None)
        except Exception as error:
            end = await self._end_by(error, was_running=running is not None)
        self.command_has_ended = True
        if running:
            may_have_run = running.started_at is not None or end.outcome == "lost"
            await self._node.launchers.end_children(self.job.known_as)
        if not self.job.launch.spec.keep_on_failure:
            await self._node.launchers.limiter.finish(self.job)  # early, as saving may take long
        ordered = self._stopper.as_seen_from(end)
        told = explain(end, ordered, self.job, self.folder)
        self._stopper.order(told.outcome, told.reason)  # no later cause counts
        if told.outcome == "exited" and told.code:
            peak_mib = self.status.peak.get("memory_mib") or 0
            told = await self._node.fitness.failed_run(told, self.job, peak_mib)
        self._foretell(told.outcome, told.reason)
        saved = await self._save_outputs(end, ordered) if may_have_run else Saved()
        if saved.failure and (told.outcome, told.code) == ("exited", 0):
            told = replace(told, outcome="launch_failed", reason=saved.failure)  # no success without results
        if running and self._keeper.wants(self.job, told):
            self._keeper.begin(self.job, told, may_save_again=not (saved.was_torn or saved.failure))
            await self._keep(running.reopen)
        await self._finish(told)

    async def _stay_kept(self, find: Callable[[], Awaitable[Running]]) -> None:
        async def reopen() -> Running:
            return await (await find()).reopen()

        assert self._keeper.kept
        self.command_has_ended = True
        self.update(phase="running", started_at=self._keeper.kept.started_at)
        await self._keep(reopen)
        await self._finish(self._keeper.failure)

    async def _keep(self, reopen: Callable[[], Awaitable[Running]]) -> None:
        """Keep it open after its failure, and then save what was changed in it meanwhile."""
        assert self.job and self._keeper.kept
        end = await self._keeper.hold(reopen, self._saving.look_before_signal)
        await self._node.launchers.end_children(self.job.known_as)
        if self._keeper.kept.may_save_again:
            await self._save_outputs(end, None)

    async def _finish(self, end: Exit) -> None:
        assert self.job
        await self._node.launchers.limiter.finish(self.job)
        await self._node.preparation.finish(self.job)
        self._report(end)
        add_to_record(self.folder, ended=vars(self.status))

    async def _end_by(self, error: Exception, was_running: bool) -> Exit:
        if not isinstance(error, FleetError | OSError):
            _log.exception("Attempt %s failed", self.name)
        if was_running:
            return Exit(None, "lost", str(error) or type(error).__name__)
        is_alone = len(self._node.live_jobs()) == 1
        return await self._node.fitness.failed_start(error, self._had_room and is_alone)

    async def _salvage(self, job: Job, end: Exit) -> None:
        """End the attempt and save its outputs. Its record is left alone, as its format is not known."""
        await self._node.launchers.end_unrecorded(job, self._node.containers_in_use)
        await self._node.launchers.end_children(job.known_as)
        await self._save_outputs(end, None)
        await self._node.preparation.finish(job)
        self._report(end)

    def _report(self, end: Exit) -> None:
        self._node.ports.release(self.name)
        self.command_has_ended = True
        self.update(
            phase="ended",
            outcome=end.outcome,
            reason=self._shown(end.reason),
            exit_code=end.code,
            wanted_mib=end.wanted_mib,
            ended_at=end.at or time.time(),
            usage={},
            used_by_card={},
        )

    async def _start(self) -> Running | None:
        job = self.job
        assert job and self.task
        if self._stopper.ending:
            return None
        self._had_room = self._node.fitness.has_room_for_files_of(job)
        self._preparing = True
        try:
            launcher = await self._prepare(job)
        except asyncio.CancelledError:
            if self._stopper.ending and self.task.uncancel() == 0:
                return None
            raise
        finally:
            self._preparing = False
        return await launcher.start(job, records.first_facts(job))

    async def _prepare(self, job: Job) -> Launcher:
        node = self._node
        launcher = await node.launchers.launcher_for(job.launch)
        job.ports = node.ports.assign(self.name, job.launch)
        job.env = node.own_env(self.name)
        await node.preparation.prepare(job, launcher)
        await self._saving.begin()
        return launcher

    async def _watch(self, running: Running) -> Exit:
        assert self.job
        if running.started_at is None:
            return await running.wait()
        self.running = running
        self.update(
            phase="running",
            reason=self.status.reason if self.status.unsaved_until else None,  # as an earlier agent left it
            started_at=running.started_at,
            container=running.container and running.container.id,
            ports=[self._node.ports.view(binding) for binding in self.job.ports],
            lease_variables=self.job.facts.get("lease_variables", {}),
        )
        self.note_limit()
        if self._stopper.ending:
            self._begin_ending(running)
        guards = [self._saving.keep_saving(running), *guards_of(self, self.job, running, self._started)]
        guards.append(self._node.launchers.limiter.renew(self.job))  # a slow driver must not hide its end
        self._guards += map(asyncio.create_task, guards)
        try:
            return await running.wait()
        finally:
            self.running = None
            for guard in self._guards:
                guard.cancel()
            await asyncio.wait(self._guards)  # so that no earlier save overtakes the last

    async def _save_outputs(self, end: Exit, ordered: Ending | None) -> Saved:
        """Save its last outputs, however long that takes."""
        if self.status.usage:
            self.update(usage={}, used_by_card={})
        saved = await self._saving.save_last(end, ordered)
        if saved.is_incomplete:
            self.update(outputs_lost=True)
        return saved
