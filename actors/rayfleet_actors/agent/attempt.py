"""The life of one attempt, from its order to its end."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rayfleet.errors import FleetError
from rayfleet.protocol.views import Usage
from rayfleet.specs.action import UPLOADED_CODE, ActionSpec
from rayfleet.specs.units import format_seconds
from rayfleet.storage.files import replace_file
from rayfleet_actors.agent.health import until_unhealthy
from rayfleet_actors.agent.launchers.launcher import Binding, Exit, Job, Launcher, LaunchFailed, Running
from rayfleet_actors.agent.launchers.ports import Ports
from rayfleet_actors.agent.launchers.process import submitters_folder
from rayfleet_actors.agent.supervisor.folders import NodeFolder, add_to_record, attempt_name
from rayfleet_actors.agent.supervisor.logs import log_size, masked, read_log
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
_OVERRUN_GRACE = 5.0  # its neighbours are short of memory for as long as it stays


class _Ending(NamedTuple):
    outcome: Outcome
    reason: str | None
    ordered_at: float = 0
    grace: float = 0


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
    changed: Callable[["Attempt", bool], None]  # and whether its status did, or only its log


class Attempt:
    def __init__(self, key: AttemptKey, node: Surroundings) -> None:
        self.key, self.name, self._node = key, attempt_name(*key), node
        self.folder = node.folder.attempt(self.name)
        self.status = AttemptStatus(key, "starting")
        self.log_size = 0
        self.job: Job | None = None
        self.running: Running | None = None
        self.task: asyncio.Task[None] | None = None
        self._preparing = False
        self._ending: _Ending | None = None

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._node.changed(self, True)

    def notice(self, text: str) -> None:
        if text not in self.status.notices:
            self.update(notices=[*self.status.notices, text][-_MOST_NOTICES:])

    def remember_figures(self, peak: Usage) -> None:
        """In a file that is replaced, as a week of changes would swell the record."""
        with suppress(OSError):
            replace_file(Path(self.folder, "figures"), json.dumps([peak, self.status.progress]).encode())

    def launch(self, launch: Launch) -> None:
        self.job = self._job(launch, self._node.workspaces.new(self.name))
        self.task = asyncio.create_task(self._live(self._start))

    def resume(self, record: dict[str, Any]) -> None:
        """Take over from an earlier agent."""
        spec = ActionSpec.from_store(record["spec"])
        launch = Launch(self.key, spec, record["slices"], record["cpus"], record["whole_cards"])
        job = self.job = self._job(launch, Workspace(record["workspace"]))
        job.facts, job.ports = record["facts"], [Binding(*binding) for binding in record["ports"]]
        self._ending = _Ending(*record["ending"]) if "ending" in record else None
        self._on_log(log_size(self.folder))
        if "ended" in record:
            self.status = AttemptStatus(**record["ended"] | {"key": self.key})
            return
        self._node.ports.hold(self.name, job.ports)
        with suppress(OSError, ValueError):
            peak, progress = json.loads(Path(self.folder, "figures").read_bytes())
            self.update(peak=peak, progress=progress)

        async def find() -> Running:
            return await (await self._node.launcher_for(spec)).find(job, record)

        self.task = asyncio.create_task(self._live(find))

    def end(self, outcome: Outcome, reason: str | None = None) -> None:
        """The first cause stands."""
        if self._ending or self.status.phase == "ended":
            return
        if self.job is None:
            return self.update(phase="ended", outcome=outcome, reason=reason, ended_at=time.time())
        grace = self.job.launch.spec.stop_grace
        grace = min(grace, _OVERRUN_GRACE) if outcome == "overrun" else grace
        self._ending = _Ending(outcome, reason, time.time(), grace)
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
        self._ending = self._ending or _Ending(end.outcome, end.reason)
        if running:
            await self._node.end_children(self.job.known_as)
            end = await self._save_outputs(end)
        self._node.ports.release(self.name)
        self.update(
            phase="ended",
            outcome=end.outcome,
            reason=end.reason and masked(end.reason, self.job.secret_values)[:2000],
            exit_code=end.code,
            ended_at=end.at or time.time(),
            usage={},
            used_by_card={},
        )
        add_to_record(self.folder, ended=vars(self.status))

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
        launch = job.launch
        record = {
            "key": self.key,
            "spec": launch.spec.dump(),
            "slices": launch.slices,
            "cpus": launch.cpus,
            "whole_cards": launch.whole_cards,
            "workspace": job.workspace.path,
            "ports": job.ports,
            "facts": job.facts,
        }
        return await launcher.start(job, record)

    async def _prepare(self, job: Job) -> Launcher:
        node, launch = self._node, job.launch
        launcher = await node.launcher_for(launch.spec)
        job.ports = node.ports.assign(self.name, launch)
        job.env = node.own_env(self.name)
        await job.workspace.create(with_work=not submitters_folder(launch, node.config))
        if code := launch.spec.code:
            job.say("fetching its code")
            try:
                if UPLOADED_CODE.fullmatch(code):
                    await transfers.fetch_code(node.head, node.cache, code, job.workspace.work)
                else:
                    from rayfleet_actors.agent.workspace.downloads import (
                        fetch_archive,  # loads an HTTP client
                    )

                    await fetch_archive(job, node.config.settings.code_signer)
            except (FleetError, OSError) as error:
                raise LaunchFailed(f"code: {error}") from None
        if launch.restore_outputs:
            job.say("restoring its outputs")
            await transfers.restore_outputs(node.head, self.key.action, job.workspace.outputs)
        await launcher.prepare(job)
        return launcher

    async def _watch(self, running: Running) -> Exit:
        assert self.job
        if running.started_at is None:
            return await running.wait()
        spec, timer, health = self.job.launch.spec, None, None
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
        if spec.timeout:
            reason = f"it ran past its timeout of {format_seconds(spec.timeout)}"
            left = running.started_at + spec.timeout - time.time()
            timer = asyncio.get_running_loop().call_later(left, self.end, "timeout", reason)
        if spec.health_check:
            health = asyncio.create_task(self._check_health(running, spec))
        try:
            return await running.wait()
        finally:
            self.running = None
            for pending in (timer, health):
                if pending:
                    pending.cancel()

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
        if end.outcome == "exited" and end.code and self.job.launch.slices and _GPU_FULL.search(self._tail()):
            reason = "it ran out of GPU memory; raise gpu_memory, or set it to auto"
            return replace(end, outcome="gpu_out_of_memory", reason=reason)
        return end

    def _tail(self) -> bytes:
        tail, offset = b"", max(0, self.log_size - _TAIL_BYTES)
        while (part := read_log(self.folder, offset, _TAIL_BYTES))[1]:
            tail, offset = tail + part[1], part[0] + len(part[1])
        return tail

    async def _save_outputs(self, end: Exit) -> Exit:
        assert self.job
        folder = self.job.workspace.outputs
        try:
            if transfers.has_outputs(folder):
                self.update(reason="saving its outputs")
                if unread := await transfers.save_outputs(self._node.head, self.key, folder):
                    self.notice(f"{len(unread)} of its outputs could not be read, such as {unread[0]!r}")
        except Exception as error:
            self.notice(problem := f"its outputs could not be saved: {error}")
            if end.outcome == "exited" and end.code == 0:  # a success whose results are lost is none
                return replace(end, outcome="launch_failed", reason=problem)
        return end
