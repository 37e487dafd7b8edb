"""Pulls images, adds requirements to them, and remembers which ones this node brought here."""

import asyncio
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from docker.utils import parse_repository_tag

from rayfleet.errors import NewerFormat
from rayfleet.specs.units import MIB
from rayfleet.storage.versions import Format
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers import environment, requirements
from rayfleet_actors.agent.launchers.containers.commands import ContainerCommand
from rayfleet_actors.agent.launchers.containers.creation import CODE_FOLDER
from rayfleet_actors.agent.launchers.containers.engine import Engine, EngineError
from rayfleet_actors.agent.launchers.containers.labels import NODE
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.workspace.cache import Cache

Image = dict[str, Any]  # as Docker inspects it
_RECORD = Format("record of an image")
_DENIED = re.compile(r"unauthorized|denied|authentication required|auth credentials|forbidden", re.IGNORECASE)
_WITH_PYTHON = 'exec "$(command -v python || command -v python3 || echo python)" "$@"'


class _Layer(NamedTuple):
    done: int  # bytes
    total: int


def follow_pull(items: Iterable[dict[str, Any]], say: Callable[[str], None], stop: threading.Event) -> None:
    """Read a pull's stream, and say once a second how far it is. A failure comes in that stream too."""
    layers: dict[str, _Layer] = {}
    said_at = 0.0
    for item in items:
        if "error" in item or "errorDetail" in item:
            raise EngineError(f"Docker: {item.get('error') or item['errorDetail'].get('message')}", 500)
        if stop.is_set():
            return
        _note_progress(layers, item)
        if layers and time.monotonic() - said_at >= 1:
            said_at = time.monotonic()
            done = sum(layer.done for layer in layers.values())
            total = sum(layer.total for layer in layers.values())
            say(f"{done / MIB:.0f} of {total / MIB:.0f} MiB")


def _note_progress(layers: dict[str, _Layer], item: dict[str, Any]) -> None:
    name = item.get("id", "")
    detail = item.get("progressDetail") or {}
    if item.get("status") == "Downloading" and detail.get("total", 0) > 0:
        layers[name] = _Layer(detail.get("current", 0), detail["total"])
    elif name in layers:  # any later step means that its download is over
        layers[name] = layers[name]._replace(done=layers[name].total)


class Images:
    def __init__(self, engine: Engine, folder: NodeFolder, cache: Cache) -> None:
        self._engine = engine
        self._cache = cache
        self._mark = folder.mark
        self._records = Path(folder.root, "images")  # a file for each, touched at every use

    async def for_job(self, job: Job) -> tuple[Image, Image]:
        """Return the image that the action names, and the one that has its requirements too."""
        spec = job.launch.spec
        assert spec.image
        named = image = await self._present(job, spec.image)
        self._use(job, named)
        if spec.requirements:
            image = await self._with_requirements(job, named)
            self._use(job, image)
        return named, image

    def own(self) -> dict[str, float]:
        """Return when each image that this node brought here was last used, by its id."""
        files = [file for file in self._records.glob("*") if "." not in file.name]  # no draft or copy
        return {f"sha256:{file.name}": file.stat().st_mtime for file in files}

    async def remove(self, image: str) -> None:
        """Remove an image, unless a container uses it or someone has given it another name."""
        file = self._file(image)
        with suppress(EngineError, NewerFormat, OSError, ValueError, KeyError, TypeError):
            facts = await self._engine.unless_gone("inspect_image", image)
            if facts and set(facts["RepoTags"] or ()) <= set(_RECORD.read(file)["names"]):
                await self._engine.call("remove_image", image)
            file.unlink()

    def _file(self, image: str) -> Path:
        return self._records / image.removeprefix("sha256:")

    def _use(self, job: Job, image: Image) -> None:
        job.facts["image"] = image["Id"]
        with suppress(OSError):
            os.utime(self._file(image["Id"]))

    def _note_as_own(self, image: Image) -> None:
        _RECORD.write(self._file(image["Id"]), {"names": image["RepoTags"] or []})

    async def _present(self, job: Job, name: str) -> Image:
        """Return the image, after pulling it if the action's `pull` asks for that."""
        inspect = partial(self._engine.unless_gone, "inspect_image", name)
        pull = job.launch.spec.pull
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
                self._note_as_own(pulled)
            return pulled

    async def _pull(self, job: Job, name: str) -> None:
        given = job.launch.spec.env | job.launch.secrets
        loop = asyncio.get_running_loop()
        stop = threading.Event()
        repository, tag = parse_repository_tag(name)

        def say(progress: str) -> None:
            if not stop.is_set():
                job.say(f"pulling {name}: {progress}")

        def say_from_thread(progress: str) -> None:
            loop.call_soon_threadsafe(say, progress)

        def pull(client: Any, login: dict[str, str] | None) -> None:
            items = client.pull(repository, tag or "latest", stream=True, decode=True, auth_config=login)
            follow_pull(items, say_from_thread, stop)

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
                self._note_as_own(image)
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
        container = job.facts["helper"] = await self._engine.create(helper)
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
