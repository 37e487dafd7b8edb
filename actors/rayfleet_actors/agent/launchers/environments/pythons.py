"""Finds the Python that an action asks for among the node's, or has uv fetch one."""

import glob
import hashlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from rayfleet.specs.python_ranges import admits, can_be_met
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.environments.workshop import StepFailed, Workshop, uv_of_the_node
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.workspace.cache import Cache

_NUMBERED = re.compile(r"python(3\.[0-9]+)")
_OF_THE_MIRROR = ("UV_PYTHON_INSTALL_MIRROR", "UV_PYTHON_DOWNLOADS_JSON_URL")
_OF_THE_ANSWER = ("PATH", "HOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYENV_VERSION")
_MOST_REMEMBERED = 256
_USELESS_SECONDS = 60.0  # for which a program that gave no answer is not asked again


@dataclass(frozen=True)
class Python:
    """As `inside.describe` gives it."""

    executable: str
    version: str
    abi: str
    libc: str
    sites: list[str]  # the folders of its packages
    path: list[str]  # its sys.path, which also has what `.pth` files add
    pip_wheels: list[str]

    def fits(self, wanted: str | None) -> bool:
        """A version means the usual CPython, and neither PyPy nor a free-threaded one."""
        is_usual = re.match(r"cpython-[0-9]+m?-", self.abi) is not None
        return wanted is None or (is_usual and admits(wanted, self.version))

    def packages(self) -> list[str]:
        """List the records of the packages that it sees, whose names include their versions."""
        names = []
        for folder in self.path:
            with suppress(OSError):
                names += sorted(name for name in os.listdir(folder) if name.endswith("-info"))
        return names


class Pythons:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # By a program and its variables: its answer, and the state of its files then.
        self._known: dict[tuple[str | None, ...], tuple[Python, list[int]]] = {}
        self._useless_until: dict[tuple[str | None, ...], float] = {}
        self._unlisted: dict[str, str] = {}  # by the version that was wanted: what uv has found

    async def choose(self, job: Job, workshop: Workshop, wanted: str | None) -> Python:
        """Prefer the `python` on the action's PATH, which has the machine's packages."""
        for program in _programs(workshop.env["PATH"], wanted):
            python = await self._describe(workshop, program)
            if python and python.fits(wanted):
                return python
        if wanted is None:
            raise LaunchFailed(
                "requirements: there is no python on the action's PATH; set `python` to get one"
            )
        workshop = replace(workshop, uv_program=[uv_of_the_node()])
        return await self._find_by_uv(job, workshop, wanted) or await self._fetch(job, workshop, wanted)

    async def _describe(self, workshop: Workshop, program: str) -> Python | None:
        question = (program, *map(workshop.env.get, _OF_THE_ANSWER))
        if question in self._known:
            python, state = self._known[question]
            if state == _state_of(program, python):
                return python
        if time.monotonic() < self._useless_until.get(question, 0):
            return None
        try:
            python = Python(**await replace(workshop, python=[program, "-E"]).ask("describe"))
        except StepFailed:  # as from Python 2, or a shim of pyenv's for a version that is not chosen
            self._useless_until[question] = time.monotonic() + _USELESS_SECONDS
            return None
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
            self._useless_until.clear()
        self._known[question] = python, _state_of(program, python)
        return python

    async def _find_by_uv(self, job: Job, workshop: Workshop, wanted: str) -> Python | None:
        """Look among those that the node's user has installed with uv."""
        if self._cache.has(_entry_of(job, workshop, wanted)):
            return None
        if not os.path.exists(self._unlisted.get(wanted, "")):
            try:
                words = ("python", "find", "--no-project", "--no-config", "--no-cache", "--system", wanted)
                self._unlisted[wanted] = (await workshop.uv(*words)).strip()
            except StepFailed:
                return None
        python = await self._describe(workshop, self._unlisted[wanted])
        return python if python and python.fits(wanted) else None

    async def _fetch(self, job: Job, workshop: Workshop, wanted: str) -> Python:
        async def fill(folder: str) -> None:
            job.say(f"fetching Python {wanted}")
            options = ("--no-bin", "--no-cache", "--no-config", "--install-dir", folder)
            await workshop.uv("python", "install", *options, wanted)

        try:
            async with self._cache.entry(_entry_of(job, workshop, wanted), fill) as folder:
                job.facts["python"] = folder
        except StepFailed as error:
            raise LaunchFailed(
                f"python: the node has no Python {wanted}, and cannot fetch one ({error}). "
                "Install it in setup_commands, or name a mirror in UV_PYTHON_INSTALL_MIRROR"
            ) from None
        programs = sorted(map(os.path.realpath, glob.glob(f"{glob.escape(folder)}/*/bin/python3")))
        python = await self._describe(workshop, programs[0]) if programs else None
        if python is None or not python.fits(wanted):
            self._cache.discard(folder)
            raise LaunchFailed(f"python: the Python {wanted} that was fetched does not run on this node")
        return python


def is_on_the_path(python: Python, path: str) -> bool:
    """Say whether `python` and `python3` start this very one, and not by a shim that may choose another."""
    found = [shutil.which(name, path=path) for name in ("python", "python3")]
    folder = os.path.dirname(python.executable)
    return all(
        each and os.path.dirname(each) == folder and os.path.samefile(each, python.executable)
        for each in found
    )


def _programs(path: str, wanted: str | None) -> Iterator[str]:
    usual = filter(None, (shutil.which(name, path=path) for name in ("python", "python3")))
    yield from usual
    if wanted is None:
        return
    for folder in dict.fromkeys(filter(os.path.isabs, path.split(os.pathsep))):
        for program in sorted(glob.glob(f"{glob.escape(folder)}/python3.*")):
            numbered = _NUMBERED.fullmatch(os.path.basename(program))
            if numbered and can_be_met(wanted, numbered[1]):
                yield program
    yield sys.executable


def _entry_of(job: Job, workshop: Workshop, wanted: str) -> str:
    """An action may name its own mirror, so no user gets a Python that another has fetched."""
    identity = json.dumps([job.launch.user, wanted, *map(workshop.env.get, _OF_THE_MIRROR)])
    return f"python-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def _state_of(program: str, python: Python) -> list[int]:
    """Give times that change when the Python is replaced, or gets another `.pth` file."""
    return [
        os.stat(path).st_ctime_ns
        for path in (program, python.executable, *python.sites)
        if os.path.exists(path)
    ]
