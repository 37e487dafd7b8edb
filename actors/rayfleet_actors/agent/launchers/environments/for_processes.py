"""Gives a process its Python and its requirements, as a virtual environment that attempts have in common."""

import asyncio
import hashlib
import math
import os
import platform
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache

from rayfleet.storage.scanning import Scan
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers import environment
from rayfleet_actors.agent.launchers.environments import editables, venvs
from rayfleet_actors.agent.launchers.environments.installing import Installation, install
from rayfleet_actors.agent.launchers.environments.pythons import Python, Pythons, is_on_the_path
from rayfleet_actors.agent.launchers.environments.recipe import Recipe, read_recipe
from rayfleet_actors.agent.launchers.environments.secrets import forms_of_secrets
from rayfleet_actors.agent.launchers.environments.sharing import Parcel, Sharing
from rayfleet_actors.agent.launchers.environments.venvs import Venv
from rayfleet_actors.agent.launchers.environments.workshop import Run, StepFailed, Workshop, uv_of_the_node
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.agent.workspace.workspaces import remove
from rayfleet_actors.protocol.environments import environment_name

CHECK_SECONDS = 2.0  # after an attempt's end, so that a sweep's short attempts share one look at every file
_REST_FOR_WORK = 30  # so that those looks take a small share of the agent's time
_LONGEST_REST = 60.0
OFFER_SECONDS = 600.0  # between two comparisons of an environment with the fleet's
_COMPILED = "rayfleet-compiled"  # a mark that travels with it
_NO_CACHE = {"UV_NO_CACHE": "1"}


@dataclass(frozen=True)
class _Order:
    job: Job
    workshop: Workshop
    recipe: Recipe
    python: Python
    key: str  # in the fleet

    @property
    def key_on_the_node(self) -> str:
        """Unlike the fleet's key, this covers where the Python is."""
        return self.recipe.key(self.key, self.python.executable, self.python.sites)

    @property
    def is_shared(self) -> bool:
        return bool(self.job.launch.spec.requirements) and self.recipe.is_reusable


class ProcessEnvironments:
    def __init__(self, cache: Cache, sharing: Sharing) -> None:
        self._cache = cache
        self._sharing = sharing
        self._pythons = Pythons(cache)
        self._venvs: dict[str, Venv] = {}  # by their keys on the node
        self._offered_at: dict[str, float] = {}  # by folder, on the monotonic clock
        self._unchecked: set[str] = set()
        self._resting_until = 0.0

    def load(self) -> None:
        """Find what earlier agents have built. Blocks."""
        folders = (
            path for path in self._cache.last_uses() if os.path.basename(path).startswith(venvs.PREFIX)
        )
        self._venvs = {venv.key: venv for venv in filter(None, map(Venv.load, folders))}

    def names(self) -> list[str]:
        return [venv.name for venv in self._venvs.values() if venv.name and self._cache.has(venv.folder)]

    async def provide(self, job: Job, run: Run) -> dict[str, str]:
        """Give the variables that select the attempt's environment, which is fetched or built if need be."""
        if job.launch.spec.requirements:
            job.say("installing its requirements")
        workshop = Workshop(run, environment.for_installing(os.environ, job.env))
        recipe = await read_recipe(job, workshop.env, job.facts["workdir"])
        python = await self._pythons.choose(job, workshop, recipe.python)
        if not job.launch.spec.requirements and is_on_the_path(python, job.env["PATH"]):
            return {}
        key = recipe.key(venvs.LAYOUT, python.version, python.abi, python.libc, python.packages(), _system())
        order = _Order(job, workshop, recipe, python, key)
        if order.is_shared:
            job.facts["environment"] = key
        async with self._cache.lock(order.key_on_the_node):
            folder = self._reuse(order) or await self._make(order)
        top = venvs.top_of(folder)
        variables = {"VIRTUAL_ENV": str(top), "PATH": f"{top}/bin:{job.env['PATH']}"}
        if job.launch.spec.requirements:
            # Also on PYTHONPATH, for such commands as torchrun, which start the Python that they came with.
            folders = [str(venvs.site_packages_of(top)), job.env.get("PYTHONPATH")]
            variables["PYTHONPATH"] = ":".join(filter(None, folders))
        return variables | editables.lay_out(top, _work_of(job))

    def take_back(self, job: Job) -> None:
        """Look for changes that an attempt has made to its environment, a moment after its end."""
        venv = next((each for each in self._venvs.values() if each.folder == job.facts.get("venv")), None)
        if venv and venv.folder not in self._unchecked:
            self._unchecked.add(venv.folder)
            self._sharing.spawn(self._check(venv))

    async def _check(self, venv: Venv) -> None:
        await asyncio.sleep(max(CHECK_SECONDS, self._resting_until - time.monotonic()))
        self._unchecked.discard(venv.folder)
        began = time.monotonic()
        if not await on_own_thread(lambda _: venv.is_intact()):
            self._retire(venv)
        ended = time.monotonic()
        self._resting_until = ended + min(_REST_FOR_WORK * (ended - began), _LONGEST_REST)

    def _retire(self, venv: Venv) -> None:
        if (present := self._venvs.get(venv.key)) and present.folder == venv.folder:
            del self._venvs[venv.key]
        self._offered_at.pop(venv.folder, None)
        venv.retire()

    def _reuse(self, order: _Order) -> str | None:
        venv = self._venvs.get(order.key_on_the_node) if order.recipe.is_reusable else None
        if venv is None:
            return None
        if not (self._cache.has(venv.folder) and venv.looks_intact()):
            self._retire(venv)
            return None
        order.job.facts["venv"] = venv.folder  # which keeps it from being tidied away
        os.utime(venv.folder)
        offered_at = self._offered_at.get(venv.folder, -math.inf)
        if order.is_shared and time.monotonic() - offered_at >= OFFER_SECONDS:
            self._offered_at[venv.folder] = time.monotonic()
            self._sharing.spawn(self._offer_again(order, venv))
        return venv.folder

    async def _offer_again(self, order: _Order, venv: Venv) -> None:
        """Keep the fleet's copy alive, and give way to it if it is another build with its own versions."""
        parcel = None if venv.may_have_secrets else self._parcel_of(venv)
        tree = await self._sharing.offer_again(order.job, order.key, parcel)
        if tree and tree != self._venvs.get(venv.key, venv).tree:
            self._retire(venv)

    async def _make(self, order: _Order) -> str:
        async def fill(folder: str) -> None:
            order.job.facts["venv"] = folder
            self._offered_at[folder] = time.monotonic()
            if not order.is_shared:
                await self._build(order, folder)
            elif not await self._fetch(order, folder):
                await self._sharing.build(order.job, order.key, lambda: self._build(order, folder))

        # A name of its own, since attempts may still be using one that was retired.
        name = f"{venvs.PREFIX}{order.key[:12]}-{os.urandom(4).hex()}"
        try:
            async with self._cache.entry(name, fill) as folder:
                if not any(venv.folder == folder for venv in self._venvs.values()):
                    os.utime(folder, (0, 0))  # no other attempt can use it
                return folder
        except StepFailed as error:
            raise LaunchFailed(f"its environment cannot be made: {error}") from None

    async def _fetch(self, order: _Order, folder: str) -> bool:
        top = venvs.top_of(folder)
        tree = await self._sharing.fetch(order.job, order.key, top)
        if tree is None:
            await remove(str(top))
            return False
        workshop = replace(order.workshop, uv_program=[uv_of_the_node()], env=order.workshop.env | _NO_CACHE)
        await venvs.create(workshop, order.python, top)
        await self._keep(order, folder, is_compiled=(top / _COMPILED).exists(), tree=tree)
        return True

    async def _build(self, order: _Order, folder: str) -> Parcel | None:
        top = venvs.top_of(folder)
        user = hashlib.sha256(repr(order.job.launch.user).encode()).hexdigest()[:16]
        # Each user has a cache of uv's own, as it has private packages and what builds have made of them.
        async with self._cache.entry(f"uv-{user}") as downloads:
            env = {"UV_CACHE_DIR": f"{downloads}/cache"} | order.workshop.env
            python = f"{top}/bin/python"
            workshop = replace(order.workshop, env=env, python=[python, "-E"], uv_program=[uv_of_the_node()])
            await venvs.create(workshop, order.python, top)
            installation = Installation([], is_reusable=True)
            if order.job.launch.spec.requirements:
                installation = await install(order.job, workshop, order.recipe, python, str(top))
            await venvs.add_pip(workshop, order.python, top)
        if not installation.is_reusable:
            return None
        editables.move_out(installation.packages, venvs.site_packages_of(top), top, _work_of(order.job))
        if any(package.editable_url for package in installation.packages):
            await on_own_thread(lambda _: venvs.add_commands_of_base(order.python, top))
        if installation.is_compiled:
            (top / _COMPILED).touch()
        return self._parcel_of(await self._keep(order, folder, installation.is_compiled))

    async def _keep(self, order: _Order, folder: str, is_compiled: bool, tree: str | None = None) -> Venv:
        name = environment_name(order.job.launch.spec, order.job.launch.user)
        sealed = await on_own_thread(lambda _: Venv.seal(folder, order.key_on_the_node, name))
        has_secrets = bool(forms_of_secrets(order.job))
        venv = replace(sealed, is_compiled=is_compiled, tree=tree, was_built_with_secrets=has_secrets)
        venv.save()
        self._venvs[venv.key] = venv
        return venv

    def _parcel_of(self, venv: Venv) -> Parcel:
        @asynccontextmanager
        async def files() -> AsyncIterator[Scan]:
            yield await on_own_thread(lambda _: venv.files_to_share())

        def note_tree(tree: str) -> None:
            if self._venvs.get(venv.key) == venv:
                stored = self._venvs[venv.key] = replace(venv, tree=tree)
                with suppress(OSError):
                    stored.save()

        return Parcel(files, venv.is_compiled, venv.is_intact, note_tree)


def _work_of(job: Job) -> str:
    return os.path.realpath(f"{job.places[0]}/work")  # as uv and build backends see it


@cache
def _system() -> list[str | None]:
    release: dict[str, str] = {}
    with suppress(OSError):
        release = platform.freedesktop_os_release()
    return [platform.machine(), release.get("ID"), release.get("VERSION_ID")]
