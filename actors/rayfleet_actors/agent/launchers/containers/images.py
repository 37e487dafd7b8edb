"""Pulls images, adds requirements to them, and remembers which ones this node brought here."""

import asyncio
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from docker.utils import parse_repository_tag

from rayfleet.specs.units import MIB
from rayfleet.storage.files import replace_file
from rayfleet_actors.agent.launchers import environment, requirements
from rayfleet_actors.agent.launchers.containers.commands import ContainerCommand
from rayfleet_actors.agent.launchers.containers.creation import CODE_FOLDER
from rayfleet_actors.agent.launchers.containers.engine import NODE, Engine, EngineError
from rayfleet_actors.agent.launchers.launcher import Job, LaunchFailed
from rayfleet_actors.agent.supervisor.folders import FORMAT, NodeFolder
from rayfleet_actors.agent.workspace.cache import Cache

Image = dict[str, Any]  # as Docker inspects it
_DENIED = re.compile(r"unauthorized|denied|authentication required|auth credentials|forbidden", re.IGNORECASE)
_WITH_PYTHON = 'exec "$(command -v python || command -v python3 || echo python)" "$@"'


def follow_pull(items: Iterable[dict[str, Any]], say: Callable[[str], None], stop: threading.Event) -> None:
    """A pull that fails has still answered 200; the cause is in its stream."""
    layers: dict[str, tuple[int, int]] = {}
    said_at = 0.0
    for item in items:
        if "error" in item or "errorDetail" in item:
            raise EngineError(f"Docker: {item.get('error') or item['errorDetail'].get('message')}", 500)
        if stop.is_set():
            return
        detail, layer = item.get("progressDetail") or {}, item.get("id", "")
        if item.get("status") == "Downloading" and detail.get("total", 0) > 0:
            layers[layer] = detail.get("current", 0), detail["total"]
        elif layer in layers:
            layers[layer] = layers[layer][1], layers[layer][1]
        if layers and time.monotonic() - said_at >= 1:
            said_at = time.monotonic()
            done, total = (sum(sizes) for sizes in zip(*layers.values(), strict=True))
            say(f"{done / MIB:.0f} of {total / MIB:.0f} MiB")


class Images:
    def __init__(self, engine: Engine, folder: NodeFolder, cache: Cache) -> None:
        self._engine, self._cache, self._mark = engine, cache, folder.mark
        self._ledger = Path(folder.root, "images")  # a file for each, touched at every use

    async def for_job(self, job: Job) -> tuple[Image, Image]:
        """The image that the action names, and the one that has its requirements too."""
        spec = job.launch.spec
        assert spec.image
        named = image = await self._present(job, spec.image)
        self._use(job, named)
        if spec.requirements:
            self._use(job, image := await self._with_requirements(job, named))
        return named, image

    def own(self) -> dict[str, float]:
        """When each was last used, by id."""
        return {f"sha256:{file.name}": file.stat().st_mtime for file in self._ledger.glob("[!.]*")}

    async def remove(self, image: str) -> None:
        """One that a container uses, or that someone has given another name, stays."""
        file = self._file(image)
        with suppress(EngineError, OSError, ValueError):
            facts = await self._engine.unless_gone("inspect_image", image)
            if facts and set(facts["RepoTags"] or ()) <= set(json.loads(file.read_bytes())["names"]):
                await self._engine.call("remove_image", image)
            file.unlink()

    def _file(self, image: str) -> Path:
        return self._ledger / image.removeprefix("sha256:")

    def _use(self, job: Job, image: Image) -> None:
        job.facts["image"] = image["Id"]
        with suppress(OSError):
            os.utime(self._file(image["Id"]))

    def _claim(self, image: Image) -> None:
        record = {"format": FORMAT, "names": image["RepoTags"] or []}
        replace_file(self._file(image["Id"]), json.dumps(record).encode())

    async def _present(self, job: Job, name: str) -> Image:
        inspect, pull = partial(self._engine.unless_gone, "inspect_image", name), job.launch.spec.pull
        image: Image | None = None if pull == "always" else await inspect()
        if image:
            return image
        if pull == "never":
            raise LaunchFailed(f"image {name} is not on the node, and pull is never")
        job.say(f"pulling {name}")
        async with self._cache.lock(f"pull {name}"):
            meanwhile: Image | None = await inspect() if pull == "missing" else None
            if meanwhile:
                return meanwhile
            before = await self._engine.call("images", quiet=True, all=True)
            await self._pull(job, name)
            pulled: Image = await self._engine.call("inspect_image", name)
            if pulled["Id"] not in before:
                self._claim(pulled)
            return pulled

    async def _pull(self, job: Job, name: str) -> None:
        given, loop, stop = (
            job.launch.spec.env | job.launch.secrets,
            asyncio.get_running_loop(),
            threading.Event(),
        )
        repository, tag = parse_repository_tag(name)

        def say(progress: str) -> None:
            loop.call_soon_threadsafe(
                lambda: None if stop.is_set() else job.say(f"pulling {name}: {progress}")
            )

        def pull(client: Any, login: dict[str, str] | None) -> None:
            items = client.pull(repository, tag or "latest", stream=True, decode=True, auth_config=login)
            follow_pull(items, say, stop)

        try:
            try:
                # Without the action's log-in first: that may be for a registry that it pushes to.
                await self._engine.run(partial(pull, login=None))
            except EngineError as error:
                if not (_DENIED.search(str(error)) and "REGISTRY_PASSWORD" in given):
                    raise
                login = {"username": given.get("REGISTRY_USER", ""), "password": given["REGISTRY_PASSWORD"]}
                await self._engine.run(partial(pull, login=login))
        except EngineError as error:
            fix = "; check its name, and the action's secrets REGISTRY_USER and REGISTRY_PASSWORD"
            denied = error.status and _DENIED.search(str(error))
            raise LaunchFailed(f"cannot pull {name}: {error}{fix if denied else ''}") from None
        finally:
            stop.set()

    async def _with_requirements(self, job: Job, base: Image) -> Image:
        job.say("installing its requirements")
        wanted = await requirements.resolve(job, base["Id"], CODE_FOLDER)
        repository = f"rayfleet-requirements-{self._mark}"
        name = f"{repository}:{wanted.digest}"
        async with self._cache.lock(name):
            image: Image | None = await self._engine.unless_gone("inspect_image", name)
            if not image:
                await self._install(job, base, wanted, repository)
                image = await self._engine.call("inspect_image", name)
                assert image
                self._claim(image)
        return image

    async def _install(
        self, job: Job, base: Image, wanted: requirements.Requirements, repository: str
    ) -> None:
        spec = job.launch.spec
        helper = {
            "Image": base["Id"],
            "Entrypoint": ["sleep", "86400"],
            "Labels": {NODE: self._mark},
            "HostConfig": {"Binds": [f"{job.workspace.work}:{CODE_FOLDER}"], "NetworkMode": spec.network},
        }
        container = job.facts["helper"] = (await self._engine.call("create_container_from_config", helper))[
            "Id"
        ]
        try:
            await self._engine.call("start", container)
            # The variables go to the command alone: the container's own would become part of the image.
            env = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_NO_CACHE_DIR": "1", "HOME": "/root"}
            env |= environment.for_pip(os.environ) | spec.env | job.launch.secrets
            argv = ["/bin/sh", "-c", _WITH_PYTHON, "sh", *requirements.PIP_INSTALL, "/dev/stdin"]
            pip = await ContainerCommand.start(
                self._engine, container, argv, user="0", environment=env, workdir=CODE_FOLDER
            )
            await requirements.run_step(pip, wanted.text)
            await self._engine.run(partial(_commit, container=container, name=repository, tag=wanted.digest))
        finally:
            del job.facts["helper"]
            await asyncio.shield(self._engine.remove(container))


def _commit(client: Any, container: str, name: str, tag: str) -> None:
    # The SDK's own call gives up after the client's timeout, which a layer with PyTorch in it can outlast.
    place = {"container": container, "repo": name, "tag": tag}
    client._raise_for_status(client.post(client._url("/commit"), params=place, json={}, timeout=None))
