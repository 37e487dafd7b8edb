"""A node's launchers, and what concerns them all."""

import asyncio
import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from rayfleet_actors.agent.launchers.environments.node_environments import Environments
from rayfleet_actors.agent.launchers.launcher import Job, Launcher, Running
from rayfleet_actors.agent.launchers.ports import Ports
from rayfleet_actors.agent.launchers.process import ProcessLauncher
from rayfleet_actors.agent.leases.keeper import Keeper
from rayfleet_actors.agent.leases.launcher import LeaseLauncher
from rayfleet_actors.agent.limiter.limiter import Limiter
from rayfleet_actors.agent.saving.writers import Writers, find_writers
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.tracker import Container, Tracker
from rayfleet_actors.protocol.messages import AgentConfig, Launch

if TYPE_CHECKING:
    # Docker's SDK is slow to import, so this is loaded only once a container is needed.
    from rayfleet_actors.agent.launchers.containers.launcher import DockerLauncher


class NodeLaunchers:
    def __init__(
        self,
        config: AgentConfig,
        supervision: Supervision,
        tracker: Tracker,
        environments: Environments,
        ports: Ports,
    ) -> None:
        self._config = config
        self._supervision = supervision
        limiter = self.limiter = Limiter(config, supervision.folder, tracker)
        self._docker_needs = (config, supervision, tracker, limiter, environments, ports)
        self._processes = ProcessLauncher(config, supervision, limiter, environments)
        self.leases = Keeper(config.node_id, supervision, tracker)
        self._for_leases = LeaseLauncher(self.leases, supervision, limiter)
        self.docker: DockerLauncher | None = None
        self._loading_docker = asyncio.Lock()

    async def start(self) -> None:
        if self._config.settings.docker_socket or os.path.exists(self._supervision.folder.used_docker):
            await self._load_docker()

    async def close(self) -> None:
        if self.docker:
            await self.docker.close()

    async def launcher_for(self, launch: Launch) -> Launcher:
        self.leases.register.forget(launch.key.action)  # an ended lease's id may have been used again
        if launch.lease:
            return self._for_leases
        return self._processes if launch.spec.image is None else await self._load_docker()

    async def end_unrecorded(self, job: Job, in_use: Callable[[], set[str]]) -> None:
        """End all that an attempt runs, without knowing whether it is a process or a container."""
        if self.leases.register.file_of(job.launch.key.action).exists():
            self.leases.register.close(job.launch.key.action)
        if self.docker:
            await self.docker.end_unrecorded(job, in_use)
        await self._processes.end_unrecorded(job)

    async def find_writers(self, job: Job, running: Running) -> Writers | None:
        children = (await self.children()).get(job.known_as, [])
        return await find_writers(job, running, self._supervision.families, [each.id for each in children])

    async def children(self) -> dict[str, list[Container]]:
        """List the containers that attempts started, which they can only where the socket is allowed."""
        if not self._config.settings.docker_socket:
            return {}
        docker = await self._load_docker()
        return docker.children.known()

    async def end_children(self, parent: str) -> None:
        if self._config.settings.docker_socket:
            docker = await self._load_docker()
            if stuck := await docker.children.end(parent):
                pids = [child.pid for child in stuck if child.pid]
                self._supervision.faults.note(f"a container that {parent} started", pids)

    async def _load_docker(self) -> "DockerLauncher":
        async with self._loading_docker:
            if self.docker is None:
                name = "rayfleet_actors.agent.launchers.containers.launcher"
                module = await asyncio.to_thread(importlib.import_module, name)
                self.docker = module.DockerLauncher(*self._docker_needs)
        assert self.docker
        return self.docker
