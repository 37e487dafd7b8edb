"""Pulls images, and remembers which ones this node brought here."""

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from rayfleet.errors import NewerFormat
from rayfleet.storage.versions import Format
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.containers import pulls
from rayfleet_actors.agent.launchers.containers.derived import DerivedImages, Image
from rayfleet_actors.agent.launchers.containers.engine import Engine, EngineError
from rayfleet_actors.agent.launchers.environments.node_environments import Environments
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.supervisor.folders import NodeFolder

_RECORD = Format("record of an image")


class Images:
    def __init__(self, engine: Engine, folder: NodeFolder, environments: Environments) -> None:
        self._engine = engine
        self._environments = environments
        self._cache = environments.cache
        self.derived = DerivedImages(engine, folder.mark, environments)
        self._records = Path(folder.root, "images")  # a file for each, touched at every use
        self._stalled_at: dict[str, float] = {}  # by the image's name, on the monotonic clock

    async def for_job(self, job: Job) -> tuple[Image, Image]:
        """Return the image that the action names, and the one that has its requirements too."""
        spec = job.launch.spec
        assert spec.image
        named = image = await self._present(job, spec.image)
        self._use(job, named)
        if spec.requirements:
            image = await self.derived.derive(job, named)
            if not self._file(image["Id"]).exists():
                self._note_as_own(image)
            self._use(job, image)
        elif spec.python:
            await self.derived.check_python(job, named, spec.python)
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
            self._environments.names_of_images.pop(image, None)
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
        pull = job.launch.spec.pull
        image = None if pull == "always" else await self._inspect(name)
        if image:
            return image
        if pull == "never":
            raise LaunchFailed(f"image {name} is not on the node, and pull is never")
        job.say(f"pulling {name}")
        return await pulls.patiently(job, name, partial(self._pull_in_turn, job, name))

    async def _inspect(self, name: str) -> Image | None:
        image: Image | None = await self._engine.unless_gone("inspect_image", name)
        return image

    async def _pull_in_turn(self, job: Job, name: str) -> Image:
        asked_at = time.monotonic()
        async with self._cache.lock(f"pull {name}"):
            meanwhile = await self._inspect(name) if job.launch.spec.pull == "missing" else None
            if meanwhile:
                return meanwhile
            if self._stalled_at.get(name, asked_at) > asked_at:
                raise pulls.Stalled  # it counts for all who waited, or each would stall in turn
            before = await self._engine.call("images", quiet=True, all=True)
            try:
                await pulls.pull(job, name, self._engine.socket)
            except pulls.Stalled:
                self._stalled_at[name] = time.monotonic()
                raise
            pulled: Image = await self._engine.call("inspect_image", name)
            if pulled["Id"] not in before:
                self._note_as_own(pulled)
            return pulled
