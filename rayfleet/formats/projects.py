"""Reads a Python project's own files: pyproject.toml, uv.lock and .python-version."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from rayfleet.errors import InvalidInput
from rayfleet.formats.text import decode, read_bounded
from rayfleet.specs.python_ranges import as_range, can_be_met, check_python, is_a_range

PYPROJECT = "pyproject.toml"
MOST_LOCK_BYTES = 16 * 2**20
_MOST_BYTES = 256 * 1024
_PINNED = re.compile(r"(?:c?python[@-]?)?(3\.[0-9]+(?:\.[0-9]+)?)(?:-linux-.*)?")
_NAME = re.compile(r"[\w.-]+")
_LOCAL_KINDS = ("editable", "virtual", "directory", "path")
_LOCAL_SOURCE = re.compile(rf"^source = \{{ (?:{'|'.join(_LOCAL_KINDS)}) = ", re.MULTILINE)
_PACKAGE = "[[package]]"

Table = dict[str, Any]


class Project(NamedTuple):
    file: Path
    document: Table

    @classmethod
    def read(cls, folder: Path) -> "Project":
        file = folder / PYPROJECT
        return cls(file, _parsed(decode(read_bounded(file, _MOST_BYTES)), file))

    def table(self, *keys: str) -> Table:
        return _table(self.document, *keys)

    @property
    def requires_python(self) -> str | None:
        wanted = self.table("project").get("requires-python")
        if wanted and not is_a_range(str(wanted)):
            raise InvalidInput(f"{self.file} has requires-python = {wanted!r:.40}; write it like >=3.11")
        return str(wanted) if wanted else None

    @property
    def extras(self) -> dict[str, list[str]]:
        given = self.table("project", "optional-dependencies")
        return {canonicalize_name(name): _texts(lines) for name, lines in given.items()}

    @property
    def dependencies(self) -> list[str]:
        return _texts(self.table("project").get("dependencies"))

    @property
    def all_dependencies(self) -> list[str]:
        """With those of its extras."""
        return [*self.dependencies, *(line for lines in self.extras.values() for line in lines)]

    def sources(self) -> Iterator[tuple[str, Table]]:
        """Yield each entry of `[tool.uv.sources]`, with its package's name."""
        for name, given in self.table("tool", "uv", "sources").items():
            for source in given if isinstance(given, list) else [given]:
                yield canonicalize_name(name), _table(source)

    def local_sources(self) -> Iterator[tuple[str, bool]]:
        """Yield each path among its sources, and whether it is installed as editable."""
        for _, source in self.sources():
            if "path" in source:
                yield str(source["path"]), source.get("editable") is True

    def workspace(self) -> "Project | None":
        """Find the root of the workspace that it is a member of. Its sources apply to every member."""
        folder = Path(os.path.abspath(self.file.parent))
        for above in folder.parents:
            with suppress(InvalidInput):  # most folders have no project
                root = Project.read(above)
                return root if folder in root.members() else None
        return None

    def needs(self, workspace: "Project") -> bool:
        """Say whether it takes one of its dependencies from its workspace, or from a source named there."""
        names = {canonicalize_name(name[0]) for line in self.all_dependencies if (name := _NAME.search(line))}
        is_inherited = any(name in names for name, _ in workspace.sources())
        return is_inherited or any(source.get("workspace") for _, source in self.sources())

    def members(self) -> list[Path]:
        """List the folders of its workspace's members."""
        workspace = self.table("tool", "uv", "workspace")
        excluded = set(self.matching(_texts(workspace.get("exclude"))))
        found = self.matching(_texts(workspace.get("members")))
        return [folder for folder in found if folder not in excluded and (folder / PYPROJECT).is_file()]

    def matching(self, patterns: Iterable[str]) -> list[Path]:
        relative = (os.path.normpath(pattern) for pattern in patterns if not os.path.isabs(pattern))
        return sorted(path for each in relative if each != "." for path in self.file.parent.glob(each))


class LocalPackage(NamedTuple):
    """A package of a lock that is a file or folder beside it."""

    kind: str  # editable, virtual, directory or path
    path: str  # from the lock's folder
    metadata: Table  # what it required when it was locked


class Lock(NamedTuple):
    file: Path
    text: str
    local_packages: list[LocalPackage]

    @classmethod
    def read(cls, file: Path) -> "Lock":
        """Parse only the local packages, as a whole lock takes a good part of a second."""
        text = decode(read_bounded(file, MOST_LOCK_BYTES)).replace("\r\n", "\n")
        header, *blocks = text.split(f"\n{_PACKAGE}\n")
        local = [f"{_PACKAGE}\n{block}" for block in blocks if _LOCAL_SOURCE.search(block)]
        # With none, another tool has laid the file out.
        document = _parsed("\n".join([header, *local]) if local else text, file)
        if "version" not in document:
            raise InvalidInput(f"{file} is not a lock of uv's; write it again with `uv lock`")
        packages = [
            LocalPackage(kind, str(path), _table(package, "metadata"))
            for package in _packages_of(document)
            for kind, path in _table(package, "source").items()
            if kind in _LOCAL_KINDS
        ]
        return cls(file, text, packages)

    def versions(self) -> set[tuple[str, str]]:
        """Give the name and the version of each package that comes from an index. This parses it whole."""
        packages = _packages_of(_parsed(self.text, self.file))
        listed = (each for each in packages if "registry" in _table(each, "source"))
        return {(str(each.get("name")), str(each.get("version"))) for each in listed}

    def check_fresh(self) -> None:
        """Refuse a lock whose projects now require other packages. uv has the last word, on the node."""
        for package in self.local_packages:
            folder = self.file.parent / package.path
            if package.kind != "path" and (folder / PYPROJECT).is_file():
                project = Project.read(folder)
                if changed := _changed_dependency(project, package.metadata):
                    raise InvalidInput(
                        f"{self.file} is out of date, as {project.file} says otherwise of {changed}; "
                        "run `uv lock`"
                    )


def python_for(project: Project, top: Path | None, given: str | None, *, follow_pin: bool) -> str | None:
    """Choose the Python as uv does: the `given` one, else the pinned one, else any that the project admits.

    `.python-version` is looked for from the project's folder up to `top`. Raises InvalidInput on a conflict.
    """
    wanted, origin = given, "python"
    if wanted is None and follow_pin:
        wanted, origin = _pinned(project.file.parent, top) or (None, origin)
    required = project.requires_python
    if required is None:
        return wanted
    if wanted is None:
        return required if can_be_met(required) else None  # the node's Python may be an older one
    if not can_be_met(wanted, required):
        raise InvalidInput(
            f"{origin} is {wanted}, but {project.file} has requires-python = {required!r}; change one of them"
        )
    return f"{as_range(wanted)},{required}" if _narrows(required, wanted) else wanted


def _narrows(required: str, wanted: str) -> bool:
    """Say whether a range may rule out some of what is wanted, as `>=3.12.4` does of 3.12."""
    return is_a_range(wanted) or (wanted.count(".") == 1 and f"{wanted}." in required)


def _pinned(folder: Path, top: Path | None) -> tuple[str, str] | None:
    above = [parent for parent in folder.parents if top and parent.is_relative_to(top)]
    files = (each / ".python-version" for each in (folder, *above))
    file = next((each for each in files if each.is_file()), None)
    if file is None:
        return None
    lines = (line.partition("#")[0].strip() for line in decode(read_bounded(file, _MOST_BYTES)).splitlines())
    word = next(filter(None, lines), "")
    version = match[1] if (match := _PINNED.fullmatch(word)) else word
    if not (match or is_a_range(word)):
        return None  # such as the name of an environment of pyenv's
    try:
        return check_python(version), str(file)
    except InvalidInput as error:
        raise InvalidInput(f"{file}: {error}") from None


def _changed_dependency(project: Project, metadata: Table) -> str | None:
    """Name a dependency that was added, removed or given another range since the project was locked."""
    dynamic = _texts(project.table("project").get("dynamic"))
    if not project.table("project") or {"dependencies", "optional-dependencies"} & set(dynamic):
        return None
    try:
        required = map(Requirement, project.all_dependencies)
        declared = {(str(canonicalize_name(each.name)), each.specifier) for each in required}
        entries = metadata.get("requires-dist", [])
        locked = {(each["name"], SpecifierSet(each.get("specifier", ""))) for each in entries}
    except (InvalidRequirement, InvalidSpecifier, LookupError, TypeError):
        return None
    # The lock keeps no range for a package that comes from a path or a URL.
    direct = {each["name"] for each in entries if each.keys() & {*_LOCAL_KINDS, "git", "url"}}
    direct &= {name for name, _ in declared}
    return min((name for name, _ in declared ^ locked if name not in direct), default=None)


def _packages_of(lock: Table) -> list[Table]:
    packages = lock.get("package")
    return [each for each in packages if isinstance(each, dict)] if isinstance(packages, list) else []


def _parsed(text: str, file: Path) -> Table:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInput(f"{file} is not valid TOML: {error}") from None


def _table(document: object, *keys: str) -> Table:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def _texts(value: object) -> list[str]:
    return list(map(str, value)) if isinstance(value, list) else []
