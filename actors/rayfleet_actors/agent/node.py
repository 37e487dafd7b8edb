"""The agent of a machine."""

import asyncio
import importlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from rayfleet.errors import Conflict, InvalidInput
from rayfleet.protocol.terminals import Size, Terminal
from rayfleet_actors.agent import records
from rayfleet_actors.agent.attempt import Attempt
from rayfleet_actors.agent.attempt_terminals import AttemptTerminals
from rayfleet_actors.agent.cleanup import Cleaner
from rayfleet_actors.agent.fitness import Fitness
from rayfleet_actors.agent.forgotten import Forgotten
from rayfleet_actors.agent.launchers import streams
from rayfleet_actors.agent.launchers.launcher import Job, Running
from rayfleet_actors.agent.launchers.ports import Ports
from rayfleet_actors.agent.monitor import Monitor
from rayfleet_actors.agent.node_launchers import NodeLaunchers
from rayfleet_actors.agent.preparation import Preparation
from rayfleet_actors.agent.progress import ProgressServer
from rayfleet_actors.agent.ray_cluster.desk import RayDesk
from rayfleet_actors.agent.relay import Relay
from rayfleet_actors.agent.reports import Reports
from rayfleet_actors.agent.saving.sending import Uplink
from rayfleet_actors.agent.ssh.opening import open_ssh
from rayfleet_actors.agent.supervisor.folders import NodeFolder, attempt_name, idle_name
from rayfleet_actors.agent.supervisor.processes import set_oom_score
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.surroundings import Surroundings
from rayfleet_actors.agent.survey import Surveyor
from rayfleet_actors.agent.tracker import Tracker
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.agent.workspace.workspaces import Workspaces, remove_tree
from rayfleet_actors.protocol.messages import (
    AgentConfig,
    AttemptKey,
    Head,
    Orders,
    Report,
    StreamData,
    StreamTarget,
)
from rayfleet_actors.protocol.terminals import Closed, Shown
from rayfleet_actors.waiting import cancel_all

_log = logging.getLogger(__name__)
SAMPLE_SECONDS = 1.0
CHECK_SECONDS = 5.0
SURVEY_SECONDS = 10.0
TIDY_SECONDS = 15.0
_FORGOTTEN_SECONDS = 600


class NodeAgent:
    """Implements `messages.Agent`.

    An attempt that had not started when an earlier agent died is unknown to this one, since its secrets were
    never on disk. The scheduler sees that in `attach`, and orders it again.
    """

    def __init__(self, config: AgentConfig, head: Head, state: Path) -> None:
        self._config = config
        self._folder = NodeFolder(state)
        self._folder.create()
        self._attempts: dict[AttemptKey, Attempt] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._reports = Reports()
        self._streams = streams.Streams()
        self._terminals = AttemptTerminals(self._attempts)
        self._supervision = Supervision(self._folder)
        remembered_for = min(_FORGOTTEN_SECONDS, config.settings.retention.age)
        self._forgotten = Forgotten(self._folder.forgotten, remembered_for)
        workspaces = Workspaces(self._folder, config.cluster, config.local_cloud)
        cache = Cache(f"{self._folder.root}/cache")
        preparation = Preparation(config, head, workspaces, cache, self._live_jobs)
        disks = [Path(state), *map(Path, workspaces.roots[1:])]
        self._tracker = Tracker(config, disks, families=self._supervision.families)
        ports = Ports(config)
        self._launchers = NodeLaunchers(
            config, self._supervision, self._tracker, preparation.environments, ports
        )
        self._cleaner = Cleaner(
            config.settings, self._attempts, workspaces, cache, preparation.inputs, self._launchers
        )
        self._fitness = Fitness([self._folder.attempts, *workspaces.roots], config.settings.disk_threshold)
        self._monitor = Monitor(
            self._tracker,
            self._launchers.limiter,
            self._supervision,
            config.settings,
            self._attempts,
            self._reports,
            self._launchers.children,
            preparation.inputs,
            preparation.environments,
            self._fitness,
        )
        self._surveyor = Surveyor(self._folder, config.local_cloud, self._tracker, self._reports)
        relay = Relay(head, self._live_jobs)
        ray_desk = RayDesk(head, self._live_jobs)
        self._progress = ProgressServer(
            self._folder, self._monitor.accept_progress, self._checkpoint, relay, ray_desk.answer
        )
        self._closed = False
        self._shared = Surroundings(
            config=config,
            head=head,
            folder=self._folder,
            workspaces=workspaces,
            preparation=preparation,
            ports=ports,
            launchers=self._launchers,
            fitness=self._fitness,
            live_jobs=self._live_jobs,
            own_env=self._own_env,
            containers_in_use=self._cleaner.in_use,
            changed=self._reports.changed,
            uplink=Uplink(head, self._reports.heard_for),
        )

    async def start(self) -> None:
        set_oom_score(os.getpid(), 0)  # Ray marks its workers as the first to kill
        # Before any record is read: from here on, no order of an earlier agent is carried out.
        await self._supervision.connect()
        await self._shared.preparation.start()
        await self._monitor.sample()
        self._supervision.faults.on_change = self._monitor.publish  # or a slice could be handed out first
        await self._launchers.start()
        self._take_over_attempts()
        await self._progress.start()
        self._spawn(self._every(SAMPLE_SECONDS, self._monitor.sample))
        self._spawn(self._every(SAMPLE_SECONDS, self._launchers.leases.look))
        self._spawn(self._every(CHECK_SECONDS, self._monitor.check))
        self._spawn(self._every(CHECK_SECONDS, self._supervision.recover))
        self._spawn(self._every(SURVEY_SECONDS, self._surveyor.survey))
        self._spawn(self._every(TIDY_SECONDS, self._tidy))
        if self._config.node_type.notice:
            self._spawn(self._await_spot_notice())

    async def close(self) -> None:
        """End the agent's own work, and leave the actions running for the next agent to find."""
        if self._closed:
            return
        self._closed = True
        self._reports.begin(None, {})
        self._progress.close()
        tasks = [*self._tasks, *(attempt.task for attempt in self._attempts.values() if attempt.task)]
        await cancel_all(tasks)
        await self._shared.preparation.close()
        await self._fitness.close()
        await self._streams.close_idle(float("inf"))
        await self._supervision.close()
        await self._launchers.close()
        self._surveyor.close()
        await asyncio.to_thread(self._tracker.close)
        self._forgotten.close()

    async def attach(self, session: str, log_offsets: dict[AttemptKey, int]) -> Report:
        self._reports.begin(session, log_offsets)
        self._reports.node_changed(self._monitor.node)
        for attempt in self._attempts.values():
            self._reports.changed(attempt)
        report = self._reports.take()
        statuses = [replace(each, keepsake=self._attempts[each.key].keepsake) for each in report.attempts]
        return replace(report, attempts=statuses)

    async def apply(self, session: str, orders: Orders) -> None:
        self._reports.check(session)
        for key in orders.stop:
            attempt = self._attempts.get(key) or self._add(key)
            attempt.end("stopped")
        for launch in orders.launch:
            if known := self._attempts.get(launch.key):
                self._reports.changed(known)
            elif attempt_name(*launch.key) in self._forgotten:
                self._add(launch.key).end("launch_failed", "an attempt of this id has just run on this node")
            else:
                self._add(launch.key).launch(launch)
        for key in orders.discard:
            if known := self._attempts.get(key):
                known.release_outputs("its owner asked")
        for key in orders.forget:
            self._forget(key)

    async def poll(self, session: str, wait: float) -> Report:
        return await self._reports.wait(session, wait)

    async def open_stream(self, key: AttemptKey, target: StreamTarget) -> str:
        running = self._running(key)
        if target.ssh:
            attempt = self._attempts[key]
            return await self._streams.add(await open_ssh(lambda: attempt.running, self._progress.folder))
        if target.command:
            return await self._streams.add(await running.exec(target.command))
        port = target.port or 0
        if not 1 <= port <= 65535:
            raise InvalidInput("Give a command, or a port from 1 to 65535.")
        address = await running.address(port)
        return await self._streams.add(await streams.connect(*address))

    async def write_stream(self, stream: str, data: bytes) -> None:
        await self._streams.get(stream).write(data)

    async def read_stream(self, stream: str, wait: float) -> StreamData:
        return await self._streams.read(stream, wait)

    async def close_stream(self, stream: str) -> None:
        await self._streams.close(stream)

    async def open_terminal(self, key: tuple[str, int], command: list[str], terminal: Terminal) -> str:
        return await self._streams.add(await self._running(AttemptKey(*key)).exec(command, terminal))

    async def resize_stream(self, stream: str, size: Size) -> None:
        await self._streams.resize(stream, size)

    async def read_terminal(
        self, key: tuple[str, int], offset: int | None, wait: float
    ) -> Shown | Closed | None:
        return await self._terminals.read(AttemptKey(*key), offset, wait)

    async def write_terminal(self, key: tuple[str, int], typist: str, offset: int, keys: bytes) -> int:
        return await self._terminals.write(AttemptKey(*key), typist, offset, keys)

    async def resize_terminal(self, key: tuple[str, int], size: Size) -> None:
        await self._terminals.resize(AttemptKey(*key), size)

    def _running(self, key: AttemptKey) -> Running:
        attempt = self._attempts.get(key)
        if attempt is None or attempt.running is None:
            raise Conflict(f"Action {key.action} is not running.")
        return attempt.running

    def _take_over_attempts(self) -> None:
        """Resume what earlier agents began. A record that cannot be read costs only its own attempt."""
        live = set(self._supervision.live)
        live -= set(map(idle_name, os.listdir(self._folder.attempts)))  # their attempts find them
        for name in live.union(os.listdir(self._folder.attempts)):
            folder = self._folder.attempt(name)
            key = records.key_of(name)
            is_current = name in live or (records.has_begun(folder) and name not in self._forgotten)
            if key is None or not is_current:
                remove_tree(folder)
                continue
            try:
                record = records.load_record(folder)
            except records.UnreadableRecord as problem:
                _log.error("Giving up attempt %s, whose record cannot be read: %s", name, problem)
                self._add(key).give_up(str(problem))
            else:
                self._add(key).resume(record)

    def _live_jobs(self) -> list[Job]:
        return [each.job for each in self._attempts.values() if each.job and each.status.phase != "ended"]

    def _add(self, key: AttemptKey) -> Attempt:
        attempt = self._attempts[key] = Attempt(AttemptKey(*key), self._shared)
        return attempt

    def _forget(self, key: AttemptKey) -> None:
        attempt = self._attempts.get(key)
        if attempt and attempt.task and not attempt.task.done():
            # The scheduler gave it up while this node was cut off; it must not run on unseen.
            attempt.end("stopped")
            attempt.release_outputs("the scheduler had given the attempt up")
            attempt.task.add_done_callback(lambda task: None if task.cancelled() else self._forget(key))
            return
        self._forgotten.add(attempt_name(*key))
        self._reports.forget(key)
        if attempt := self._attempts.pop(key, None):
            self._spawn(self._cleaner.remove(attempt))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _every(self, seconds: float, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(seconds)
            try:
                await work()
            except Exception:
                _log.exception("The agent's periodic work failed")

    async def _tidy(self) -> None:
        await self._streams.close_idle(time.monotonic())
        await self._cleaner.tidy()

    async def _await_spot_notice(self) -> None:
        spot = await asyncio.to_thread(importlib.import_module, "rayfleet_actors.agent.spot")
        self._monitor.set_spot_notice(await spot.wait_for_notice(self._config.node_type.notice))

    def _own_env(self, name: str) -> dict[str, str]:
        env = self._progress.environment(name)
        if self._config.settings.docker_socket:
            env["RAYFLEET_CONTAINER_LABEL"] = f"rayfleet.parent={self._folder.mark}.{name}"
        return env

    async def _checkpoint(self, name: str) -> bool:
        for attempt in self._attempts.values():
            if attempt.job and attempt.job.known_as == name and attempt.status.phase != "ended":
                await attempt.checkpoint()
                return True
        return False
