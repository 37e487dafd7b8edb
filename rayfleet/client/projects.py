"""Checks a pyproject.toml or a uv.lock among the `requirements`, and settles the Python that it asks for."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from rayfleet.errors import InvalidInput
from rayfleet.formats.projects import PYPROJECT, Lock, Project, python_for
from rayfleet.specs.python_ranges import check_python
from rayfleet.specs.requirements import ProjectEntry

# These keys of [tool.uv] change what is installed, and only uv can follow them.
_FOR_UV = {
    *("index", "index-url", "extra-index-url", "find-links", "no-index", "exclude-newer", "prerelease"),
    *("override-dependencies", "constraint-dependencies", "exclude-dependencies"),
    *("no-build-isolation", "no-build-isolation-package", "extra-build-dependencies", "pip"),
}


def lines_for_project(entry: ProjectEntry, code: Path | None, code_is_remote: bool) -> list[str]:
    """Give a plain project's dependencies, which need no `code`. Any other is left for the node to read."""
    file = Path(entry.path)
    if code_is_remote and not file.is_absolute():
        return [str(entry)]
    if entry.is_lock:
        lock = _read_lock(file)
        project = Project.read(file.parent)
        paths = [package.path for package in lock.local_packages]
    else:
        project = Project.read(file.parent)
        paths = [path for path, _ in project.local_sources()]
    _check_extras(project, entry)
    workspace = project.workspace()
    needed_workspace = workspace if workspace and project.needs(workspace) else None
    has_sources = needed_workspace or any(project.sources())
    has_settings = any(_sends_settings(each, code) for each in (project, workspace) if each)
    if not (entry.is_lock or entry.extras or has_sources or has_settings):
        return _dependencies(project)
    if code is None:  # it is in the archive, or in the submitter's folder on the local cloud
        return [str(entry._replace(path=Path(os.path.relpath(file)).as_posix()))]
    _check_within(code, file, paths)
    if needed_workspace and not _is_sent(needed_workspace.file, code):
        raise InvalidInput(f"{file} needs its workspace; send {needed_workspace.file.parent} as code")
    return [str(entry)]


def _read_lock(file: Path) -> Lock:
    if not os.path.exists(file) and os.path.isfile(file.with_name(PYPROJECT)):
        if workspace := Project.read(file.parent).workspace():
            shared = workspace.file.with_name(file.name)
            raise InvalidInput(f"there is no {file}, as a workspace has one lock for all; give {shared}")
        raise InvalidInput(f"there is no {file} yet; run `uv lock`")
    lock = Lock.read(file)
    lock.check_fresh()
    return lock


def _sends_settings(project: Project, code: Path | None) -> bool:
    return _is_sent(project.file, code) and not _FOR_UV.isdisjoint(project.table("tool", "uv"))


def _is_sent(file: Path, code: Path | None) -> bool:
    return code is not None and file.is_relative_to(os.path.abspath(code))


def follow_project(
    fields: dict[str, Any], entry: ProjectEntry, code: Path | None, head_knows_python: Callable[[], bool]
) -> None:
    """Refuse a Python that the project rules out. Set `python` if the node will not see the project."""
    file = Path(entry.path)
    if not (file.is_absolute() and os.path.isfile(file.with_name(PYPROJECT))):
        return
    has_own_python = bool(fields.get("image") or fields.get("kind") or fields.get("pool"))
    given = fields.get("python")
    try:
        given = None if given is None else check_python(str(given))
    except InvalidInput:
        return  # the field's own check says where the mistake stands
    top = Path(os.path.abspath(code or os.curdir))
    wanted = python_for(Project.read(file.parent), top, given, follow_pin=not has_own_python)
    was_inlined = not any(file.name in str(line) for line in fields["requirements"])
    if wanted and was_inlined and not has_own_python and (given or head_knows_python()):
        fields["python"] = wanted


def _dependencies(project: Project) -> list[str]:
    if not isinstance(project.table("project").get("dependencies"), list):
        raise InvalidInput(
            f"{project.file} has no list of dependencies under [project]; "
            "to install the project with all that it needs, give `.` and send its folder as code"
        )
    return project.dependencies


def _check_extras(project: Project, entry: ProjectEntry) -> None:
    if not entry.extras or "optional-dependencies" in project.table("project").get("dynamic", ()):
        return
    members = map(Project.read, project.members() if entry.is_lock else ())
    known = {name for each in (project, *members) for name in each.extras}
    for extra in entry.extras:
        if canonicalize_name(extra) not in known:
            fix = f"choose from {', '.join(sorted(known))}" if known else "remove it"
            raise InvalidInput(f"{project.file} has no extra {extra[:40]!r}; {fix}")


def _check_within(code: Path, file: Path, paths: list[str]) -> None:
    """Refuse a project that needs a folder which is not sent. An absolute path may be a shared disk's."""
    root = os.path.abspath(code)
    if not file.is_relative_to(root):
        raise InvalidInput(f"{file} is outside the code, where the node reads it; send its folder as code")
    for path in paths:
        place = Path(os.path.abspath(file.parent / path))
        if not os.path.isabs(path) and not place.is_relative_to(root):
            raise InvalidInput(f"{file} needs {path}, which is outside the code; send a folder above both")
        if not os.path.isabs(path) and not place.exists():
            raise InvalidInput(f"{file} needs {path}, but there is no {place}; check the path")
