"""Starts attempts as containers beside the agent, even where the agent is in one itself."""

import asyncio
import hmac
import itertools
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rayfleet.specs.units import MIB
from rayfleet_actors.agent.attempt import Surroundings
from rayfleet_actors.agent.cleanup import Leftover
from rayfleet_actors.agent.launchers import environment
from rayfleet_actors.agent.launchers.containers import creation
from rayfleet_actors.agent.launchers.containers.children import Children
from rayfleet_actors.agent.launchers.containers.engine import (
    ACTION,
    ATTEMPT,
    FACTS,
    NODE,
    Engine,
    EngineError,
    labelled,
)
from rayfleet_actors.agent.launchers.containers.images import Images
from rayfleet_actors.agent.launchers.containers.running import NEVER, RunningContainer, boot_id, variables
from rayfleet_actors.agent.launchers.launcher import Binding, Job, Running
from rayfleet_actors.agent.progress import SOCKET_NAME
from rayfleet_actors.agent.supervisor.folders import FORMAT, begin_record
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.tracker import Tracker
from rayfleet_actors.agent.workspace.workspaces import Workspace

KEPT_CONTAINERS = 20  # of ended actions, for a restart in the same one
KEPT_SECONDS = 86400
_HELPER_SECONDS = 60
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


def _open_to_all(folders: list[str]) -> None:
    """For a container's user, who may be anyone. The folder above them is the agent's alone."""
    for folder in folders:
        for parent, _, files in os.walk(folder):
            for path in (parent, *(os.path.join(parent, name) for name in files)):
                if not os.path.islink(path):
                    os.chmod(path, 0o777 if os.stat(path).st_mode & 0o100 else 0o666)


def _workspace_of(container: dict[str, Any]) -> str | None:
    return json.loads(container["Labels"][FACTS])["workspace"] if FACTS in container["Labels"] else None


def _last_use(container: dict[str, Any]) -> float:
    with suppress(OSError):
        if workspace := _workspace_of(container):
            return os.stat(Workspace(workspace).work).st_mtime
    return float(container["Created"])


class DockerLauncher:
    def __init__(self, node: Surroundings, supervision: Supervision, tracker: Tracker) -> None:
        self._node, self._supervision, self._tracker = node, supervision, tracker
        self._engine, self._mark = Engine(), node.folder.mark
        self._images = Images(self._engine, node.folder, node.cache)
        self._choosing = asyncio.Lock()  # whether an ended container is restarted or removed
        self._disk: str | None = None
        self.children = Children(self._engine, self._mark)
        Path(node.folder.used_docker).touch()

    async def close(self) -> None:
        self.children.close()
        self._engine.close()

    async def prepare(self, job: Job) -> None:
        launch, config = job.launch, self._node.config
        creation.volume_binds(job, config, self._engine.socket)  # refuse before a long pull
        await self._find_disk()
        named, image = await self._images.for_job(job)
        job.facts |= {"image_config": named["Config"] or {}, "boot": boot_id()}
        job.facts["fingerprint"] = self._fingerprint(job, image["Id"])
        job.facts["progress"] = os.path.dirname(job.env["RAYFLEET_PROGRESS_SOCKET"])
        job.env["RAYFLEET_PROGRESS_SOCKET"] = f"{creation.PROGRESS_FOLDER}/{SOCKET_NAME}"
        job.env = environment.of_attempt(job, config, creation.OUTPUT_FOLDER)
        own = variables(job.facts["image_config"])
        torch = None if launch.spec.requirements else own.get("PYTORCH_VERSION")
        job.env |= self._tracker.caps(launch, own | job.env, torch)
        # An entry point may drop root. Code keeps its modes where it can, as a build copies them.
        as_root = (job.facts["image_config"].get("User") or "0").partition(":")[0] in ("0", "root")
        await asyncio.to_thread(
            _open_to_all, [job.workspace.outputs, *([] if as_root else [job.workspace.work])]
        )

    async def start(self, job: Job, record: dict[str, Any]) -> Running:
        image, progress = job.facts.pop("image_config"), job.facts.pop("progress")
        if not (job.launch.same_container and await self._reuse(job)):
            await self._create(
                job, creation.container_config(job, self._node.config, image, self._engine.socket, progress)
            )
        begin_record(
            self._node.folder.attempt(job.name),
            record | {"workspace": job.workspace.path, "ports": job.ports},
        )
        return await self.find(job, record)

    async def find(self, job: Job, record: dict[str, Any]) -> Running:
        log_bytes = self._node.config.settings.retention.log_size * MIB
        running = RunningContainer(job, self._engine, self._supervision, log_bytes)
        await running.start_once()
        return running

    def _fingerprint(self, job: Job, image: str) -> str:
        launch = job.launch
        spec = launch.spec.model_dump(mode="json", include=_SHAPES_A_CONTAINER)
        shape = [image, spec, launch.slices, launch.cpus, launch.env, launch.secrets, launch.replica]
        return hmac.digest(
            self._node.folder.signing_key, json.dumps(shape, sort_keys=True).encode(), "sha256"
        ).hex()

    async def _create(self, job: Job, config: dict[str, Any]) -> None:
        key = job.launch.key
        identity = {NODE: self._mark, ACTION: key.action, ATTEMPT: str(key.number)}
        facts = {
            "format": FORMAT,
            "made_for": job.name,
            "workspace": job.workspace.path,
            "ports": job.ports,
            "fingerprint": job.facts["fingerprint"],
        }
        config["Labels"] = identity | {FACTS: json.dumps(facts)}
        job.facts["started_before"] = NEVER
        for count in itertools.count():
            name = f"rayfleet-{self._mark[:8]}-{job.name}" + (f"-{count}" if count else "")
            try:
                job.facts["container"] = (
                    await self._engine.call("create_container_from_config", config, name)
                )["Id"]
                return
            except EngineError as error:
                if error.status != 409 or count > 100:
                    raise
            holder = await self._engine.unless_gone("inspect_container", name)
            labels = (holder and holder["Config"]["Labels"]) or {}
            # One that has run, with no record here, is of an older action whose id is being used again.
            if identity.items() <= labels.items() and holder["State"]["StartedAt"] == NEVER:
                theirs = json.loads(labels[FACTS])
                alike = theirs["fingerprint"] == facts["fingerprint"]
                if alike and await self._move_into(job, holder["Id"], theirs, with_work=True):
                    return

    async def _reuse(self, job: Job) -> bool:
        labels = f"{NODE}={self._mark}", f"{ACTION}={job.launch.key.action}"
        async with self._choosing:
            found = await self._engine.run(lambda client: labelled(client, *labels))
            theirs = json.loads(found[0]["Labels"][FACTS]) if found else {}
            if not found or found[0]["State"] not in ("exited", "created"):
                why = "the earlier one is not on this node"
            elif theirs["fingerprint"] != job.facts["fingerprint"]:
                why = "its cards, image, secrets or settings have changed"
            else:
                state = (await self._engine.call("inspect_container", found[0]["Id"]))["State"]
                if await self._move_into(job, found[0]["Id"], theirs, with_work=False):
                    job.facts |= {"started_before": state["StartedAt"], "made_for": theirs["made_for"]}
                    return True
                why = "a port of the earlier one is taken"
        job.notice(f"it runs in a new container, as {why}")
        return False

    async def _move_into(self, job: Job, container: str, theirs: dict[str, Any], with_work: bool) -> bool:
        """A container's ports and folders are fixed, so the attempt takes those. Outputs are the latest."""
        ports, fresh = [Binding(*binding) for binding in theirs["ports"]], job.workspace
        held = {(port.host_port, port.protocol) for port in job.ports}
        wanted = {(port.host_port, port.protocol) for port in ports}
        if not all(self._node.ports.available(*port) for port in wanted - held):
            return False
        self._node.ports.release(job.name)
        self._node.ports.hold(job.name, ports)
        job.ports, job.workspace, job.facts["container"] = ports, Workspace(theirs["workspace"]), container
        if job.workspace != fresh:
            await job.workspace.take_over(fresh, with_work)
        return True

    async def _find_disk(self) -> None:
        if self._disk is None:
            root = (await self._engine.call("info"))["DockerRootDir"]
            self._disk = root if os.path.isdir(root) else self._node.folder.state
            if Path(self._disk) not in self._tracker.disks:
                self._tracker.disks.append(Path(self._disk))

    async def _containers(self) -> list[dict[str, Any]]:
        return await self._engine.run(lambda client: labelled(client, f"{NODE}={self._mark}"))

    async def kept_workspaces(self) -> set[str] | None:
        """None while Docker cannot say."""
        with suppress(EngineError):
            return set(filter(None, map(_workspace_of, await self._containers())))
        return None

    async def leftovers(self, in_use: Callable[[], set[str]]) -> list[Leftover]:
        async def remove_container(container: str, workspace: str | None) -> None:
            async with self._choosing:
                if not {container, workspace} & in_use():
                    with suppress(EngineError):
                        await self._engine.remove(container)
                        if workspace:
                            await Workspace(workspace).remove()

        async def remove_image(image: str) -> None:
            if image not in in_use():
                await self._images.remove(image)

        try:
            await self._find_disk()
            containers = await self._containers()
        except EngineError:
            return []
        assert self._disk
        own_images = self._images.own().items()
        found = [Leftover(at, self._disk, partial(remove_image, image)) for image, at in own_images]
        busy, kept = in_use(), set[str]()
        for container in sorted(containers, key=_last_use, reverse=True):
            action, workspace = container["Labels"].get(ACTION), _workspace_of(container)
            used_at = _last_use(container)
            if container["Id"] in busy:
                continue
            # One of no action is a helper that a killed agent has left.
            expired = time.time() - used_at > (KEPT_SECONDS if action else _HELPER_SECONDS)
            if action:
                expired |= action in kept or len(kept) >= KEPT_CONTAINERS or container["State"] == "running"
                kept.add(action)
            removal = partial(remove_container, container["Id"], workspace)
            if action or expired:
                found += [
                    Leftover(used_at, disk, removal, expired) for disk in (self._disk, workspace) if disk
                ]
        return found
