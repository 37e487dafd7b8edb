"""Derives an image that has an action's requirements, and shares what that adds with other nodes."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rayfleet.specs.container_rules import CODE_FOLDER
from rayfleet.specs.variables import extended_over
from rayfleet.storage.scanning import Scan, scan
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers import environment
from rayfleet_actors.agent.launchers.containers import uv_kit
from rayfleet_actors.agent.launchers.containers.commands import ContainerCommand
from rayfleet_actors.agent.launchers.containers.creation import variables_of_image
from rayfleet_actors.agent.launchers.containers.engine import Engine
from rayfleet_actors.agent.launchers.containers.helpers import helper
from rayfleet_actors.agent.launchers.environments.installing import install
from rayfleet_actors.agent.launchers.environments.node_environments import Environments
from rayfleet_actors.agent.launchers.environments.pythons import Python
from rayfleet_actors.agent.launchers.environments.recipe import Recipe, read_recipe
from rayfleet_actors.agent.launchers.environments.sharing import Parcel
from rayfleet_actors.agent.launchers.environments.workshop import StepFailed, Workshop
from rayfleet_actors.agent.launchers.launcher import Job, Stream
from rayfleet_actors.agent.workspace.workspaces import remove
from rayfleet_actors.protocol.environments import environment_name

Image = dict[str, Any]  # as Docker inspects it

_LAYOUT = "layer 1"  # of what is stored; it is part of each key
_COMMIT_SECONDS = 3600.0  # a layer with PyTorch in it outlasts the usual deadline
_PYTHON = ("/bin/sh", "-c", 'exec "$(command -v python || command -v python3 || echo python)" "$@"', "sh")
_LAYER_FOLDER = "/rayfleet/layer"
_LAYER_FILE = f"{_LAYER_FOLDER}/layer.tar"
_NOT_OF_THE_LAYER = ("/rayfleet", "/tmp", "/dev", "/proc", "/sys")
_REMOVED = 2  # the kind of a change, as Docker numbers it


@dataclass(frozen=True)
class _Order:
    job: Job
    base: Image
    env: dict[str, str]
    recipe: Recipe
    key: str


class DerivedImages:
    def __init__(self, engine: Engine, mark: str, environments: Environments) -> None:
        self._engine = engine
        self._mark = mark
        self._environments = environments
        self._cache = environments.cache
        self._sharing = environments.sharing
        self._repository = f"rayfleet-requirements-{mark}"
        self._pythons: dict[str, Python] = {}  # by the image's id
        self.helpers: set[str] = set()  # those at work, which may outlast their attempts

    async def check_python(self, job: Job, base: Image, wanted: str | None) -> Python:
        """Require a version of the image's Python. No other is fetched, which would lack its packages."""
        if base["Id"] not in self._pythons:
            try:
                async with self._workshop(job, base["Id"], {}, []) as (workshop, _):
                    self._pythons[base["Id"]] = Python(**await workshop.ask("describe"))
            except StepFailed as error:
                raise LaunchFailed(
                    f"image {job.launch.spec.image} needs Python 3.7 or later: {error}"
                ) from None
        python = self._pythons[base["Id"]]
        if not python.fits(wanted):
            raise LaunchFailed(
                f"python: {wanted} is asked for, but image {job.launch.spec.image} has {python.version}; "
                "choose an image that has it, or ask for the image's version"
            )
        return python

    async def derive(self, job: Job, base: Image) -> Image:
        spec = job.launch.spec
        job.say("installing its requirements")
        of_image = variables_of_image(base["Config"] or {})
        own = extended_over(of_image, spec.env) | job.launch.secrets
        env = of_image | {"HOME": "/root"} | environment.for_installing(os.environ, own)
        recipe = await read_recipe(job, env, CODE_FOLDER)
        key = recipe.key(_LAYOUT, base["Id"], recipe.python)
        name = f"{self._repository}:{key}"
        if recipe.is_reusable:
            job.facts["environment"] = key
        async with self._cache.lock(name):
            if not (recipe.is_reusable and await self._engine.unless_gone("inspect_image", name)):
                name = await self._make(_Order(job, base, env, recipe, key))
            image: Image = await self._engine.call("inspect_image", name)
        self._environments.names_of_images[image["Id"]] = environment_name(spec, job.launch.user) or ""
        return image

    async def _make(self, order: _Order) -> str:
        """Fetch or build the image, and give its name."""
        tags = [order.key]

        async def build() -> Parcel | None:
            tags[0], parcel = await self._build(order)
            return parcel

        await self.check_python(order.job, order.base, order.recipe.python)
        if not order.recipe.is_reusable:
            await build()
        elif not await self._fetch(order):
            await self._sharing.build(order.job, order.key, build)
        return f"{self._repository}:{tags[0]}"

    async def _build(self, order: _Order) -> tuple[str, Parcel | None]:
        job = order.job
        python = self._pythons[order.base["Id"]]
        async with uv_kit.lent(self._cache) as kit:
            env = uv_kit.with_certificates(kit, order.env) | {
                "UV_NO_CACHE": "1",
                uv_kit.PYTHON: python.executable,
            }
            binds = [f"{job.workspace.work}:{CODE_FOLDER}", f"{kit}:{uv_kit.FOLDER}:ro"]
            async with self._workshop(job, order.base["Id"], env, binds) as (workshop, container):
                workshop = replace(workshop, uv_program=await uv_kit.program_in(workshop))
                installation = await install(job, workshop, order.recipe, python.executable, uv_kit.PREFIX)
                if not installation.is_reusable:
                    tag = f"{order.key}-{os.urandom(4).hex()}"
                    await self._commit(container, tag)
                    return tag, None
                changes = await self._engine.run(lambda client: client.diff(container), _COMMIT_SECONDS)
                await self._commit(container, order.key)
        return order.key, self._parcel_of(order, changes or [], installation.is_compiled)

    async def _fetch(self, order: _Order) -> bool:
        async with self._scratch() as folder:
            if not await self._sharing.fetch(order.job, order.key, Path(folder, "layer")):
                return False
            order.job.say("adding its requirements to its image")
            binds = [f"{folder}/layer:{_LAYER_FOLDER}:ro"]
            try:
                async with self._workshop(order.job, order.base["Id"], {}, binds) as (workshop, container):
                    await workshop.ask("unpack", archive=_LAYER_FILE)
                    await self._commit(container, order.key)
            except StepFailed:
                return False
        return True

    def _parcel_of(self, order: _Order, changes: list[dict[str, Any]], is_compiled: bool) -> Parcel:
        kept = [
            each for each in changes if not any(map(Path(each["Path"]).is_relative_to, _NOT_OF_THE_LAYER))
        ]
        changed = sorted(each["Path"] for each in kept if each["Kind"] != _REMOVED)
        removed = sorted(each["Path"] for each in kept if each["Kind"] == _REMOVED)

        @asynccontextmanager
        async def files() -> AsyncIterator[Scan]:
            async with self._scratch() as folder:
                os.mkdir(f"{folder}/layer")
                binds = [f"{folder}/layer:{_LAYER_FOLDER}"]
                async with self._workshop(order.job, f"{self._repository}:{order.key}", {}, binds) as (
                    workshop,
                    _,
                ):
                    await workshop.ask("pack", archive=_LAYER_FILE, changed=changed, removed=removed)
                yield scan(f"{folder}/layer")

        return Parcel(files, is_compiled)

    @asynccontextmanager
    async def _scratch(self) -> AsyncIterator[str]:
        async with self._cache.entry(f"layer-{os.urandom(8).hex()}") as folder:
            try:
                yield folder
            finally:
                await remove(folder)

    @asynccontextmanager
    async def _workshop(
        self, job: Job, image: str, env: Mapping[str, str], binds: list[str]
    ) -> AsyncIterator[tuple[Workshop, str]]:
        """Start a helper from an image, and give the way to run commands in it, and its id."""
        host = {"Binds": binds, "NetworkMode": job.launch.spec.network}
        config = {"Image": image, "Entrypoint": ["sleep", "86400"], "HostConfig": host}
        async with helper(self._engine, replace(job, facts={}), self._mark, config) as container:

            async def run(argv: list[str], variables: dict[str, str], folder: str) -> Stream:
                # The variables go to the command alone: the container's own would become part of the image.
                options = {"user": "0", "environment": variables, "workdir": folder}
                return await ContainerCommand.start(self._engine, container, argv, **options)

            self.helpers.add(container)
            try:
                await self._engine.call("start", container)
                yield Workshop(run, dict(env), python=_PYTHON), container
            finally:
                self.helpers.discard(container)

    async def _commit(self, container: str, tag: str) -> None:
        await self._engine.run(
            partial(_commit, container=container, name=self._repository, tag=tag), _COMMIT_SECONDS
        )


def _commit(client: Any, container: str, name: str, tag: str) -> None:
    # The SDK's own call takes no timeout of its own.
    place = {"container": container, "repo": name, "tag": tag}
    client._raise_for_status(
        client.post(client._url("/commit"), params=place, json={}, timeout=_COMMIT_SECONDS)
    )
