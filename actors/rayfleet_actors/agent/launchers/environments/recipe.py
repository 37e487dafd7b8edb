"""Turns an action's `requirements` into what uv is given, and into a digest of what that would install."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urljoin

from rayfleet.errors import InvalidInput
from rayfleet.formats.projects import PYPROJECT, Lock, Project, python_for
from rayfleet.formats.text import decode, read_bounded
from rayfleet.specs.requirements import (
    Line,
    ProjectEntry,
    logical_lines,
    names_a_list,
    path_of,
    project_entry,
    read_line,
    split_line,
)
from rayfleet.specs.units import MIB
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.environments.local_packages import LocalFiles
from rayfleet_actors.agent.launchers.environments.pip_settings import Settings
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.threads import on_own_thread

_MOST_LISTS = 100
_LISTS_URL = re.compile(r"https?://[^\s?#]+\.(?:txt|in|lock)(?:\?\S*)?")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
# pip took `>=1.8.*` and `>=1.8+cu111` before 24.1, and meant `>=1.8` by them.
_LOOSE_BOUND = re.compile(r"((?:[<>]=?|~=)\s*[0-9][\w.]*?)(?:\.\*|\+[\w.]+)")
# These change what a compiler makes of a package.
_OF_BUILDS = re.compile(
    r"(PIP|UV|CMAKE|SKBUILD|FLASH_ATTENTION|DS_BUILD)_.*|.*FLAGS|CC|CXX|.*CUDA_(ARCH.*|HOME)"
)
# These name lists, whose content counts as that of a `-c` line's file does.
_NAMING_LISTS = (
    *("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT", "PIP_REQUIREMENT"),
    *("UV_CONSTRAINT", "UV_BUILD_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE"),
)


@dataclass
class Recipe:
    folder: str  # where uv sees the code
    packages: list[str] = field(default_factory=list, repr=False)  # lines for uv, which may have secrets
    settings: Settings = field(default_factory=dict, repr=False)  # the options among the lines
    project: ProjectEntry | None = None  # with its absolute path
    lock: Lock | None = None
    locked: set[tuple[str, str]] = field(default_factory=set)  # its names and versions, read for a build
    has_own_index: bool = False  # the project names its default index
    has_local_folders: bool = False
    is_reusable: bool = True  # or its digest does not cover all that it installs
    python: str | None = None
    identity: list[object] = field(default_factory=list, repr=False)

    def key(self, *base: object) -> str:
        """Digest it together with what it is installed into."""
        return hashlib.sha256(json.dumps([base, self.identity]).encode()).hexdigest()[:32]


async def read_recipe(job: Job, env: Mapping[str, str], folder: str) -> Recipe:
    """`env` has the variables that lines may name, and `folder` is where uv will see the code."""
    spec = job.launch.spec
    reader = _Reader(job, env, folder)
    try:
        for entry in spec.requirements:
            await reader.read_list(entry, folder)
        if spec.requirements:
            reader.note_lists_of_variables()
        if reader.local_paths or reader.recipe.project:
            await on_own_thread(lambda _: reader.look_at_files())
    except InvalidInput as error:
        raise LaunchFailed(f"requirements: {error}") from None
    variables = {name: value for name, value in spec.env.items() if _OF_BUILDS.fullmatch(name)}
    # Secrets count by their names, so that no digest of a value is stored.
    secrets = {name: secret for name, secret in spec.secrets.items() if _OF_BUILDS.fullmatch(name)}
    reader.recipe.identity += [job.launch.user, sorted(variables.items()), sorted(secrets.items())]
    return reader.recipe


class _Reader:
    def __init__(self, job: Job, env: Mapping[str, str], folder: str) -> None:
        self._job = job
        self._env = env
        self._files = LocalFiles(job, folder)
        self._lists_read = 0
        self.recipe = Recipe(folder, python=job.launch.spec.python)
        self.local_paths: list[tuple[str, str]] = []  # each with its role

    async def read_list(self, text: str, beside: str) -> None:
        """Follow a list, which is in the folder or at the URL `beside`, and the lists that it includes."""
        for _, typed in logical_lines(text):
            self.recipe.identity.append(_VARIABLE.sub(self._without_secret, typed))
            line = _VARIABLE.sub(lambda match: self._env.get(match[1]) or match[0], typed)
            if project := project_entry(line):
                path = posixpath.normpath(posixpath.join(self.recipe.folder, project.path))
                self.recipe.project = project._replace(path=path)
            elif names_a_list(line) or _LISTS_URL.fullmatch(line):
                await self._include(_place(line, beside))
            else:
                await self._read_line(line, beside)

    def note_lists_of_variables(self) -> None:
        places = [place for name in _NAMING_LISTS for place in self._env.get(name, "").split()]
        self.local_paths += [(path, "constraint") for place in places if (path := path_of(place))]

    def _without_secret(self, variable: re.Match[str]) -> str:
        name = variable[1]
        if name in self._job.launch.secrets:
            return f"<secret {self._job.launch.spec.secrets.get(name, name)}>"
        return self._env.get(name) or variable[0]

    async def _read_line(self, text: str, beside: str) -> None:
        line = split_line(text)
        options = line.options
        for included in options.pop("requirement", ()):
            await self._include(_place(included, beside))
        for constraints in options.pop("constraint", ()):
            self._add_setting("constraint", _place(constraints, beside), "constraint")
        for link in options.pop("find-links", ()):
            self._add_setting("find-links", self._link(link, beside), "find_links")
        self.recipe.packages += _for_uv(line, options.pop("editable", []))
        self.local_paths += [
            (path, role) for path, role in read_line(text) if role in ("package", "editable")
        ]
        for name, values in options.items():
            self.recipe.settings.setdefault(name, []).extend(values)

    def _add_setting(self, name: str, place: str, role: str) -> None:
        self.recipe.settings.setdefault(name, []).append(place)
        if path := path_of(place):
            self.local_paths.append((path, role))

    def _link(self, link: str, beside: str) -> str:
        """pip looks for links beside their list, and then in its own folder."""
        place = _place(link, beside)
        file = self._files.on_the_node(place) if place.startswith("/") else None
        return place if file and file.exists() else _place(link, self.recipe.folder)

    async def _include(self, place: str) -> None:
        self._lists_read += 1
        if self._lists_read > _MOST_LISTS:
            raise InvalidInput(f"the lists include each other, or are over {_MOST_LISTS}")
        path = path_of(place)
        if path is None:
            # Imported late, as it loads an HTTP client.
            from rayfleet_actors.agent.urls.code import read_small

            await self.read_list(decode(await read_small(place, MIB)), place)
        elif file := self._files.on_the_node(path):
            await self.read_list(decode(read_bounded(file, MIB)), posixpath.dirname(path))
        else:  # it is in the image
            self.recipe.settings.setdefault("requirement", []).append(path)

    def look_at_files(self) -> None:
        """Add the local files to the identity, and follow the project. Blocks."""
        recipe = self.recipe
        if recipe.project:
            self._follow_project(recipe.project)
        for path, role in self.local_paths:
            self._files.add(path, role)
        if recipe.project is None and self._files.projects:
            self._choose_python(self._files.projects[0], follow_pin=False)
        recipe.identity.append(self._files.words)
        recipe.has_local_folders = self._files.has_folders
        recipe.is_reusable = self._files.are_known

    def _follow_project(self, entry: ProjectEntry) -> None:
        file = self._files.on_the_node(entry.path)
        if file is None:
            raise InvalidInput(f"{entry.path} is outside the code; send its folder as code")
        project = Project.read(file.parent)
        folder = posixpath.dirname(entry.path)
        self._choose_python(project, follow_pin=not self._job.launch.spec.image)
        self.recipe.has_own_index = _has_own_index(project)
        if entry.is_lock:
            lock = self.recipe.lock = Lock.read(file)
            lock.check_fresh()
            self._files.add_lock(lock, folder)
        else:
            self._files.add(posixpath.join(folder, PYPROJECT), "project")

    def _choose_python(self, project: Project, follow_pin: bool) -> None:
        top = Path(os.path.realpath(self._job.workspace.work))
        self.recipe.python = python_for(project, top, self.recipe.python, follow_pin=follow_pin)


def _place(given: str, beside: str) -> str:
    if path_of(given) is None:
        return given
    if path_of(beside) is None:
        return urljoin(beside, given)
    return posixpath.normpath(posixpath.join(beside, path_of(given) or given))


def _for_uv(line: Line, editables: list[str]) -> Iterator[str]:
    for place in editables:
        # uv has no editable installs from a repository, whose checkout nobody would edit on a node anyway.
        yield f"-e {_named(place)}" if path_of(place) else place
    if line.package:
        name, semicolon, marker = line.package.partition(";")
        is_named = not re.search(r"[/@]", name)
        package = _LOOSE_BOUND.sub(r"\1", name) + semicolon + marker if is_named else line.package
        yield " ".join([package, *line.hashes])


def _named(place: str) -> str:
    """Spell a path so that uv does not take it for a package's name."""
    place = place.removeprefix("file:") if place.startswith("file:.") else place
    return place if place.startswith((".", "/", "file:")) else f"./{place}"


def _has_own_index(project: Project) -> bool:
    settings = project.table("tool", "uv")
    indexes = settings.get("index")
    listed = [each for each in indexes if isinstance(each, dict)] if isinstance(indexes, list) else []
    return "index-url" in settings or any(each.get("default") for each in listed)
