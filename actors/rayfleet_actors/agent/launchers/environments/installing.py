"""Installs a recipe with uv, beside the packages that the Python sees already."""

import posixpath
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rayfleet.errors import InvalidInput
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.environments import pip_settings
from rayfleet_actors.agent.launchers.environments.local_packages import LocalFiles, files_in
from rayfleet_actors.agent.launchers.environments.recipe import Recipe
from rayfleet_actors.agent.launchers.environments.secrets import forms_of_secrets
from rayfleet_actors.agent.launchers.environments.workshop import StepFailed, Workshop
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.threads import on_own_thread

# Copies, since through a hard link an action could change uv's cache, and so every later environment.
_LIKE_PIP = ("--link-mode=copy", "--compile-bytecode", "--no-python-downloads")
_AGAINST_OUR_OPTIONS = ("UV_FROZEN", "UV_LOCKED")  # images often set these


@dataclass(frozen=True)
class Installed:
    """A package, as `inside.settle` describes it."""

    record: str  # the name of its dist-info
    is_compiled: bool
    is_direct: bool  # it comes from a path or a URL
    editable_url: str | None
    files: list[str]  # of an editable one, from site-packages

    @property
    def editable_folder(self) -> str | None:
        return unquote(urlsplit(self.editable_url).path) if self.editable_url else None


@dataclass(frozen=True)
class Installation:
    packages: list[Installed]
    is_reusable: bool

    @property
    def is_compiled(self) -> bool:
        return any(package.is_compiled for package in self.packages)


async def install(job: Job, workshop: Workshop, recipe: Recipe, python: str, prefix: str) -> Installation:
    """`python` is the path of the workshop's Python, and `prefix` is the folder of its environment."""
    job.say("installing its requirements")
    if lock := recipe.lock:
        recipe = replace(recipe, locked=await on_own_thread(lambda _: lock.versions()))
    secrets = [form.decode(errors="replace") for form in forms_of_secrets(job)]
    try:
        settings = pip_settings.read_settings(
            await workshop.ask("read_pip_configs"), workshop.env, recipe.settings
        )
        uv = _Uv(workshop, recipe, settings, python)
        await uv.prepare()
        # Under a lock, a package of the base serves only if it has the very version.
        since = await workshop.ask("lend", only=sorted(recipe.locked) if recipe.lock else None)
        if recipe.lock:
            await uv.sync(prefix)
        if recipe.lock and uv.has_lines:
            await workshop.ask("lend", only=None)
        if uv.has_lines or not recipe.lock:
            await uv.install_lines()
        packages = [
            Installed(**facts) for facts in await workshop.ask("settle", since=since, secrets=secrets)
        ]
    except StepFailed as error:
        raise LaunchFailed(f"requirements: cannot be installed: {error}") from None
    files = LocalFiles(job, recipe.folder)
    is_plain = await on_own_thread(lambda _: all(_is_plain(each, files, since) for each in packages))
    return Installation(packages, recipe.is_reusable and is_plain)


class _Uv:
    def __init__(
        self, workshop: Workshop, recipe: Recipe, settings: pip_settings.Settings, python: str
    ) -> None:
        connection = pip_settings.connection_variables(settings, workshop.env)
        usable = {name: value for name, value in workshop.env.items() if name not in _AGAINST_OUR_OPTIONS}
        self._workshop = replace(workshop, env=usable | connection)
        self._recipe = recipe
        self._settings = settings
        self._python = f"--python={python}"
        self._indexes: dict[str, str] = {}
        self.has_lines = bool(recipe.packages or settings.get("requirement"))

    async def prepare(self) -> None:
        recipe, settings, env = self._recipe, self._settings, self._workshop.env
        self._indexes = pip_settings.index_variables(settings, env, recipe.settings)
        if recipe.has_own_index and "index-url" not in recipe.settings:
            self._indexes.pop("UV_DEFAULT_INDEX", None)
        if (recipe.project is None or "UV_INDEX" in self._indexes) and "UV_INDEX_STRATEGY" not in env:
            self._indexes["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # pip takes the best of all indexes
        links = list(pip_settings.local_links(settings, recipe.folder).values())
        absent = await self._workshop.ask("missing", paths=links) if links else []
        self._indexes |= pip_settings.link_variables(settings, recipe.folder, absent)

    async def sync(self, prefix: str) -> None:
        project = self._recipe.project
        assert project
        folder = posixpath.dirname(project.path)
        await self._check_lock(folder)
        words = ["sync", "--frozen", "--inexact", "--all-packages", *_LIKE_PIP, self._python]
        words += [f"--extra={extra}" for extra in project.extras]
        words += [*pip_settings.build_options(self._settings), *self._refreshing()]
        await self._workshop.uv(*words, env=self._indexes | {"UV_PROJECT_ENVIRONMENT": prefix}, folder=folder)

    async def _check_lock(self, folder: str) -> None:
        """Ask without the node's indexes first, as uv takes a lock that was made with others for stale."""
        words = ("lock", "--check", "--no-python-downloads", self._python)
        neutral = {name: value for name, value in self._workshop.env.items() if not _chooses_index(name)}
        try:
            await replace(self._workshop, env=neutral).uv(*words, "--offline", folder=folder)
        except StepFailed:  # a project with dynamic metadata has to be built to tell
            try:
                await self._workshop.uv(*words, env=self._indexes, folder=folder)
            except StepFailed as error:
                raise LaunchFailed(
                    f"requirements: uv.lock may be out of date; run `uv lock` ({error})"
                ) from None

    async def install_lines(self) -> None:
        recipe = self._recipe
        words = ["pip", "install", *_LIKE_PIP, self._python, "--break-system-packages", *self._refreshing()]
        words += pip_settings.install_options(self._settings)
        lines = list(recipe.packages)
        if recipe.project and not recipe.lock:
            words += ["--project", posixpath.dirname(recipe.project.path), "-r", recipe.project.path]
            words += [f"--extra={extra}" for extra in recipe.project.extras]
        else:
            words.append("--no-config")
        if recipe.lock:
            lines += await self._locked_pins()
        # By its input, so that a secret in a line is neither on a disk nor among a process's arguments.
        given = "".join(f"{line}\n" for line in lines)
        await self._workshop.uv(*words, "-r", "-", env=self._indexes, folder=recipe.folder, given=given)

    async def _locked_pins(self) -> list[str]:
        """Pin what the lock has installed, so that a further line cannot change it."""
        locked = {f"{name}=={version}" for name, version in self._recipe.locked}
        present = await self._workshop.uv("pip", "freeze", "--no-config", self._python)
        return sorted(locked.intersection(present.split()))

    def _refreshing(self) -> list[str]:
        """uv would reuse its build of a folder at the same path, unless the metadata there has changed."""
        is_offline = bool(self._workshop.env.get("UV_OFFLINE"))
        return ["--refresh"] if self._recipe.has_local_folders and not is_offline else []


def _chooses_index(variable: str) -> bool:
    return variable in ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")


def _is_plain(package: Installed, files: LocalFiles, since: float) -> bool:
    """Say whether a package would serve another copy of the code, as a compiled editable would not."""
    folder = package.editable_folder and files.on_the_node(package.editable_folder)
    if not isinstance(folder, Path):
        return True
    try:
        has_products = any(file.stat().st_mtime >= since for file in files_in(folder))
    except (InvalidInput, OSError):
        return False
    return not (has_products or package.is_compiled)
