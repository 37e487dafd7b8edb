"""The absolute paths at which an action's processes find their folders, in every attempt and on every node.

A *place* is a path such as `/var/tmp/rayfleet-CLUSTER/ACTION`. A workspace is moved there while its attempt
lasts, and back to its node's own folder afterwards. An *alias* is a place that is only a link to another.
Several nodes may share a machine, so each step is one rename or link, and a workspace names its owner.
"""

import errno
import json
import os
import stat
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from rayfleet.errors import FleetError
from rayfleet.storage.versions import Format

SHARED_PREFIX = "rayfleet-"  # of each folder that has places in it
IN_CONTAINER = "/rayfleet"  # the place of every container, where the work folder is called `code`
OWNER_LINK = ".owner"
_OWNER = Format("owner of a workspace")
_ALIASES = Format("list of aliases")
_TAKEN = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR)


class Owner(NamedTuple):
    state: str  # its node's folder
    workspace: str  # the path by which that node knows it


def owner_of(place: str) -> Owner | None:
    with suppress(OSError, FleetError, ValueError, KeyError):
        return _owner_named_by(os.readlink(f"{place}/{OWNER_LINK}"), place)
    return None


@lru_cache(maxsize=256)  # each use of a workspace's path asks
def _owner_named_by(link: str, place: str) -> Owner:
    facts = _OWNER.upgrade(json.loads(link), place)
    return Owner(facts["state"], facts["workspace"])


def folders_at(place: str) -> tuple[str, str]:
    """Give the paths that a workspace's output folder and work folder have at a place."""
    return f"{place}/outputs", f"{place}/code" if place == IN_CONTAINER else f"{place}/work"


def at_rest(workspace: str) -> str:
    """Give the path that a process's folders have on their node while they are at no place."""
    return f"{workspace}.folders"


def make_folders(owner: Owner) -> None:
    folders = at_rest(owner.workspace)
    os.mkdir(folders)
    text = json.dumps(_OWNER.stamp(owner._asdict()))
    os.symlink(text, f"{folders}/{OWNER_LINK}")  # a link is never seen half written


def place_of(workspace: str) -> str | None:
    """Say where a workspace has been moved to, unless it has been moved back since."""
    try:
        place = os.readlink(f"{workspace}.place")
    except OSError:
        return None
    owner = owner_of(place)
    # An action may have removed its whole folder, and made a part of it again.
    is_there = owner.workspace == workspace if owner else not os.path.isdir(at_rest(workspace))
    return place if is_there and not os.path.islink(place) else None


def make_private(folder: str) -> None:
    """Make a folder for places. Anyone may have made it first, so it must prove to be ours alone."""
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise PermissionError(errno.EACCES, "it is not this user's alone", folder)


def move_in(workspace: str, place: str) -> bool:
    """Move a workspace to a place on its own filesystem. Returns False if that is taken."""
    make_private(os.path.dirname(place))
    os.symlink(place, f"{workspace}.place")  # first, so that no crash loses track of it
    try:
        os.rename(at_rest(workspace), place)
    except OSError as error:
        os.unlink(f"{workspace}.place")
        if error.errno in _TAKEN:
            return False
        raise
    return True


def add_alias(workspace: str, alias: str) -> bool:
    """Make another place lead to a workspace that has moved in. Returns False if that is taken."""
    shared = os.path.dirname(alias)
    if not (os.path.isabs(alias) and os.path.basename(shared).startswith(SHARED_PREFIX)):
        raise PermissionError(errno.EINVAL, "it is not the path of a workspace", alias)
    place = os.readlink(f"{workspace}.place")
    missing = [str(folder) for folder in Path(shared).parents if not folder.exists()]
    aliases = _aliases_of(workspace)
    aliases.setdefault(alias, [shared, *missing])
    _ALIASES.write(Path(f"{workspace}.aliases"), {"aliases": aliases})
    os.makedirs(os.path.dirname(shared), exist_ok=True)
    make_private(shared)
    with suppress(FileExistsError):
        os.symlink(place, alias)
    return os.path.realpath(alias) == place


def aliases_held_by(workspace: str) -> list[str]:
    """List the aliases that lead to a workspace now."""
    place = place_of(workspace)
    return [
        alias for alias in _aliases_of(workspace) if os.path.islink(alias) and os.readlink(alias) == place
    ]


def pass_alias(alias: str, workspace: str) -> None:
    """Make an alias lead to another workspace instead, in one step."""
    add_alias(workspace, alias)
    link = f"{alias}.{time.time_ns():x}.passing"
    os.symlink(os.readlink(f"{workspace}.place"), link)
    os.replace(link, alias)


def _aliases_of(workspace: str) -> dict[str, list[str]]:
    """List a workspace's aliases, each with the folders above it that go too, once they are empty."""
    with suppress(OSError, FleetError, ValueError, KeyError):
        return dict(_ALIASES.read(Path(f"{workspace}.aliases"))["aliases"])
    return {}


def move_out(workspace: str) -> None:
    """Move a workspace back, and free its places. Those that have passed to a successor are left alone."""
    try:
        place = os.readlink(f"{workspace}.place")
    except OSError:
        return
    if place_of(workspace):
        with suppress(FileNotFoundError):
            os.rename(place, at_rest(workspace))
    if os.access(f"{workspace}.aliases", os.F_OK):
        for alias, folders in _aliases_of(workspace).items():
            _remove_alias(alias, place, folders)
        os.unlink(f"{workspace}.aliases")
    os.unlink(f"{workspace}.place")


def _remove_alias(alias: str, place: str, folders: list[str]) -> None:
    with suppress(OSError):
        if os.readlink(alias) == place and not os.path.exists(place):
            os.unlink(alias)
    for folder in folders:
        with suppress(OSError):
            os.rmdir(folder)


def clear(place: str, root: str) -> None:
    """Free a place whose owner is dead or unknown.

    A dead node's workspace goes back to that node, which may start again and save its outputs. What belongs
    to no node goes to `root`, where it is tidied away.
    """
    with suppress(FileNotFoundError):  # someone else was quicker
        if os.path.islink(place):
            os.unlink(place)
        elif (owner := owner_of(place)) and os.path.isdir(os.path.dirname(owner.workspace)):
            os.rename(place, at_rest(owner.workspace))
        else:
            os.rename(place, f"{root}/{time.time_ns():x}.abandoned")


def on_one_mount(first: str, second: str) -> bool:
    """Whether a rename works between two folders. Linux says so before it looks for the file."""
    try:
        os.rename(f"{first}/.no such file", f"{second}/.no such file")
    except OSError as error:
        return error.errno == errno.ENOENT and os.stat(first).st_dev == os.stat(second).st_dev
    return True
