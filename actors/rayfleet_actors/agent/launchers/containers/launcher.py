"""Starts attempts as containers beside the agent, even where the agent is in one itself."""

import asyncio
import hmac
import itertools
import json
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rayfleet.specs.container_rules import OUTPUT_FOLDER, PROGRESS_FOLDER
from rayfleet.specs.units import MIB
from rayfleet.storage.files import replace_file
from rayfleet_actors.agent.errors import NodeFault
from rayfleet_actors.agent.launchers import environment
from rayfleet_actors.agent.launchers.containers import creation, opening, prelude
from rayfleet_actors.agent.launchers.containers.cards import CardGiver, Grant, runtime_of
from rayfleet_actors.agent.launchers.containers.children import Children
from rayfleet_actors.agent.launchers.containers.devices import check_devices
from rayfleet_actors.agent.launchers.containers.engine import Engine, EngineError, is_rootless, socket_in_use
from rayfleet_actors.agent.launchers.containers.image_files import ImageFiles
from rayfleet_actors.agent.launchers.containers.images import Images
from rayfleet_actors.agent.launchers.containers.kept import Kept, workspace_of
from rayfleet_actors.agent.launchers.containers.labels import ACTION, ATTEMPT, FACTS, NODE, Origin
from rayfleet_actors.agent.launchers.containers.leftovers import remove_everything
from rayfleet_actors.agent.launchers.containers.ownership import take_files_back
from rayfleet_actors.agent.launchers.containers.running import (
    NEVER,
    RunningContainer,
    while_docker_restarts,
)
from rayfleet_actors.agent.launchers.containers.user_settings import chosen_socket
from rayfleet_actors.agent.launchers.containers.working_folder import WorkingFolders
from rayfleet_actors.agent.launchers.environments.node_environments import Environments
from rayfleet_actors.agent.launchers.launcher import Job, Limits, Running
from rayfleet_actors.agent.launchers.ports import Ports
from rayfleet_actors.agent.progress import SOCKET_NAME
from rayfleet_actors.agent.supervisor.clocks import boot_id
from rayfleet_actors.agent.supervisor.folders import begin_record
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.tracker import Tracker
from rayfleet_actors.agent.workspace import layout, restoring
from rayfleet_actors.agent.workspace.workspaces import Workspace
from rayfleet_actors.protocol.messages import AgentConfig

_MOST_NAMESAKES = 100
_SHAPES_A_CONTAINER = {
    "command",
    "memory",
    "ports",
    "volumes",
    "network",
    "shm_size",
    "code",
    "workdir",
    "env",
}
# These count only where they are given, so that earlier releases' containers can still be restarted.
_LATER_FIELDS = {"entrypoint", "user", "ipc", "ulimits", "devices", "runtime", "gpu_ids", "tty"}
_LATER_FACTS = ("preload", "cgroup", "prelude")


def _bring_restored_work(job: Job, fresh: Workspace) -> None:
    """Lay the saved outputs over a kept working folder, as an attempt on another node may have saved them."""
    inside = job.facts.get("working_folder")
    if job.restored and inside:
        work = restoring.work_of(job.restored, list(job.launch.spec.inputs))
        files = (os.path.normpath(f"{inside}/{each.path}") for each in work.entries if each.kind != "folder")
        layout.move_files(files, fresh.work, job.workspace.work)


class DockerLauncher:
    def __init__(
        self,
        config: AgentConfig,
        supervision: Supervision,
        tracker: Tracker,
        limiter: Limits,
        environments: Environments,
        ports: Ports,
    ) -> None:
        self._config = config
        self._supervision = supervision
        self._limiter = limiter
        self._ports = ports
        self._folder = supervision.folder
        self._mark = self._folder.mark
        self._engine = Engine(socket_in_use(self._folder))
        self._attempts: set[asyncio.Task[Any]] = set()  # those that use the engine
        self._images = Images(self._engine, self._folder, environments)
        self._image_files = ImageFiles(self._engine, self._mark)
        self._cards = CardGiver(self._engine, self._mark, config.node_type.simulated)
        self._working_folders = WorkingFolders(self._engine, self._mark)
        self.kept = Kept(self._engine, self._images, self._folder, tracker)
        self.children = Children(self._engine, self._mark)
        if not os.path.exists(self._folder.used_docker):
            self._record(self._engine.socket)

    async def close(self) -> None:
        self.children.close()
        self._engine.close()

    def _record(self, socket: str) -> None:
        replace_file(Path(self._folder.used_docker), socket.encode())

    def _keep_engine(self) -> None:
        """Stay with the present engine until the calling attempt has ended."""
        attempt = asyncio.current_task()
        assert attempt
        self._attempts.add(attempt)
        attempt.add_done_callback(self._attempts.discard)

    async def _follow_the_command(self) -> None:
        """Move to the engine that the `docker` command uses now, unless an attempt needs the present one."""
        present = self._engine.socket
        chosen = present if self._attempts else chosen_socket()
        self._keep_engine()
        if os.path.realpath(chosen) != os.path.realpath(present):
            self._record(chosen)
            self._engine.move_to(chosen)
            await asyncio.to_thread(remove_everything, self._folder, present)

    async def choose_working_folder(self, job: Job) -> None:
        await self._follow_the_command()
        volumes = creation.volume_binds(job, self._config, self._engine.socket)  # refuse before a long pull
        check_devices(job.launch.spec)
        info = await self._engine.call("info")
        runtime = runtime_of(job, info, self._config.node_type.simulated)
        self.kept.watch_disk(info)
        job.facts["cgroup_driver"] = info.get("CgroupDriver")
        if is_rootless(info):
            job.facts["rootless"] = True
        named, _ = await self._images.for_job(job)
        job.facts["image_config"] = named["Config"] or {}
        if job.launch.spec.requirements:  # uv runs as root, and builds a package in the code's folder
            await take_files_back(self._engine, job, job.facts["image"], self._mark)
        job.facts["cards"] = await self._cards.choose(job, info, runtime)
        await self._working_folders.choose(job, job.facts["image_config"], volumes)

    async def prepare(self, job: Job) -> None:
        image_config = job.facts["image_config"]
        job.facts |= {
            "boot": boot_id(),
            "progress": os.path.dirname(job.env["RAYFLEET_PROGRESS_SOCKET"]),
        }
        job.env["RAYFLEET_PROGRESS_SOCKET"] = f"{PROGRESS_FOLDER}/{SOCKET_NAME}"
        image_env = creation.variables_of_image(image_config)
        job.env = environment.of_attempt(job, self._config, OUTPUT_FOLDER, image_env)
        await self._limiter.prepare(job, under=image_env, image_has=partial(self._image_files.has, job))
        await prelude.choose(job, job.facts["progress"], image_env, partial(self._image_files.has, job))
        job.facts["fingerprint"] = self._fingerprint(job, job.facts["image"])
        await opening.open_workspace(job, image_config)

    async def start(self, job: Job, record: dict[str, Any]) -> Running:
        image = job.facts.pop("image_config")
        progress = job.facts.pop("progress")
        cards: Grant = job.facts.pop("cards")
        opens_workdir = job.facts.pop("opens_workdir", False)
        if job.launch.same_container and await self._reuse(job):
            await opening.open_workspace(job, image)  # its kept files have been given to the node's user
        else:
            config = creation.container_config(job, self._config, image, self._engine.socket, progress, cards)
            await self._create(job, config)
            if opens_workdir:
                await opening.open_folder_of_image(self._engine, job)
        taken_over = {"workspace": job.workspace.path, "ports": job.ports}
        begin_record(self._folder.attempt(job.name), record | taken_over)
        try:
            return await self.find(job, None)
        except NodeFault:
            self._cards.doubt()
            raise

    async def find(self, job: Job, started_at: float | None) -> Running:
        self._keep_engine()
        log_bytes = self._config.settings.retention.log_size * MIB
        running = RunningContainer(job, self._engine, self._supervision, log_bytes)
        await running.start_once()
        return running

    async def end_unrecorded(self, job: Job, in_use: Callable[[], set[str]]) -> None:
        """Stop the container, if any, of an attempt of which only the name is known."""
        self._keep_engine()
        try:
            await while_docker_restarts()(self._stop_unrecorded, job, in_use())
        except EngineError as error:
            job.notice(f"if it has a container, that could not be stopped: {error}")

    async def _stop_unrecorded(self, job: Job, in_use: set[str]) -> None:
        # By its action, as a restarted container is labelled with the number of its first attempt.
        found = [each for each in await self._containers_of(job) if each["Id"] not in in_use]
        if not found:
            return
        newest = found[0]
        workspace = workspace_of(newest)
        if workspace and not os.path.isdir(job.workspace.outputs):
            job.workspace = Workspace(workspace)
            job.facts["made_for"] = os.path.basename(workspace)
        job.facts["container"] = newest["Id"]
        for container in found:
            await self._engine.stop(container["Id"], math.ceil(job.launch.spec.stop_grace))
        await take_files_back(self._engine, job, newest["ImageID"], self._mark)

    async def _containers_of(self, job: Job) -> list[dict[str, Any]]:
        """List the containers of an attempt's action on this node, the newest first."""
        return await self._engine.labelled(f"{NODE}={self._mark}", f"{ACTION}={job.launch.key.action}")

    def _fingerprint(self, job: Job, image: str) -> str:
        """Digest all that is fixed when a container is made. It is keyed, as it covers secrets."""
        launch = job.launch
        spec = launch.spec.model_dump(mode="json", include=_SHAPES_A_CONTAINER)
        shape = [image, spec, launch.slices, launch.cpus, launch.env, launch.secrets, launch.replica]
        # Only where they are given, so that earlier releases' containers can still be restarted.
        if "inputs" in job.facts or "mounts_workdir" in job.facts:
            shape += [job.input_contents, job.facts.get("mounts_workdir")]
        if launch.spec.script is not None:
            shape.append(launch.spec.script)
        later = launch.spec.model_dump(mode="json", include=_LATER_FIELDS, exclude_defaults=True)
        later |= {name: job.facts[name] for name in _LATER_FACTS if name in job.facts}
        if later:
            shape.append(later)
        text = json.dumps(shape, sort_keys=True)
        return hmac.digest(self._folder.signing_key, text.encode(), "sha256").hex()

    async def _create(self, job: Job, config: dict[str, Any]) -> None:
        """Create the container under the first free name, or adopt one that a dying agent created."""
        key = job.launch.key
        identity = {NODE: self._mark, ACTION: key.action, ATTEMPT: str(key.number)}
        origin = Origin(job.name, job.workspace.path, job.ports, job.facts["fingerprint"])
        config["Labels"] = identity | {FACTS: origin.to_label()}
        job.facts["started_before"] = NEVER
        stem = f"rayfleet-{self._mark[:8]}-{job.name}"
        for count in itertools.count():
            name = f"{stem}-{count}" if count else stem
            try:
                job.facts["container"] = await self._engine.create(config, name)
                return
            except EngineError as error:
                if error.status != 409 or count > _MOST_NAMESAKES:
                    raise
            if await self._adopt(job, name, identity):
                return

    async def _adopt(self, job: Job, name: str, identity: dict[str, str]) -> bool:
        """Take the container of this name, if it was made for this very attempt and has never run."""
        namesake = await self._engine.unless_gone("inspect_container", name)
        # One that has run, with no record here, is of an older action whose id is being used again.
        if not namesake or namesake["State"]["StartedAt"] != NEVER:
            return False
        labels = namesake["Config"]["Labels"] or {}
        origin = Origin.from_labels(labels) if identity.items() <= labels.items() else None
        if origin is None or origin.fingerprint != job.facts["fingerprint"]:
            return False
        return await self._move_into(job, namesake["Id"], origin, with_work=True)

    async def _reuse(self, job: Job) -> bool:
        """Take the container of the action's previous attempt, or say in a notice why not."""
        async with self.kept.choosing:
            obstacle = await self._move_into_previous(job)
        if obstacle:
            job.notice(f"it runs in a new container, as {obstacle}")
        return not obstacle

    async def _move_into_previous(self, job: Job) -> str | None:
        found = await self._containers_of(job)
        if not found or found[0]["State"] not in ("exited", "created"):
            return "the earlier one is not on this node"
        container = found[0]["Id"]
        origin = Origin.from_labels(found[0]["Labels"])
        if origin is None:
            return "the label of the earlier one cannot be read"
        if origin.fingerprint != job.facts["fingerprint"]:
            return "its cards, image, secrets or settings have changed"
        facts = await self._engine.call("inspect_container", container)
        if not await self._move_into(job, container, origin, with_work=False):
            return "a port of the earlier one is taken"
        job.facts |= {"started_before": facts["State"]["StartedAt"], "made_for": origin.made_for}
        return None

    async def _move_into(self, job: Job, container: str, origin: Origin, with_work: bool) -> bool:
        """Give the attempt a container's ports and folders, which are fixed. Fails if a port is taken."""
        own = {(port.host_port, port.protocol) for port in job.ports}
        wanted = {(port.host_port, port.protocol) for port in origin.ports}
        if not all(self._ports.available(*port) for port in wanted - own):
            return False
        self._ports.release(job.name)
        self._ports.take(job.name, origin.ports)
        fresh = job.workspace
        job.ports = origin.ports
        job.workspace = Workspace(origin.workspace)
        job.facts["container"] = container
        if job.workspace != fresh:
            if not with_work and job.restored and os.path.isdir(job.workspace.work):
                await on_own_thread(lambda _: _bring_restored_work(job, fresh))
            await job.workspace.take_over(fresh, with_work)
        return True
