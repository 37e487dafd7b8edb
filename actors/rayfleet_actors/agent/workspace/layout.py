"""Arranges a working folder without ever writing through a link. Every call blocks."""

import os
import shutil
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.workspace.workspaces import remove_tree

PRIVATE = ".rayfleet-work"  # in the code's folder: the working folder of an action that runs elsewhere
MOST_LINKS = 100_000


class Reserved(NamedTuple):
    """The paths in a working folder that belong to an action's inputs and outputs."""

    is_taken: Callable[[str], bool]
    has_taken_below: Callable[[str], bool]


def link_entries(foreign: str, folder: str, reserved: Reserved) -> None:
    """Fill a folder with links to another's entries, so that nothing reserved is written to the other."""
    left = MOST_LINKS
    waiting = [""]
    while waiting:
        prefix = waiting.pop()
        for entry in _entries(f"{foreign}/{prefix}", must_be_readable=not prefix):
            path = prefix + entry.name
            if reserved.is_taken(path):
                continue
            if reserved.has_taken_below(path) and _may_be_opened(entry, folder):
                os.mkdir(f"{folder}/{path}")
                waiting.append(f"{path}/")
            else:
                os.symlink(f"{foreign}/{path}", f"{folder}/{path}")
            left -= 1
            if left < 0:
                raise LaunchFailed(
                    f"outputs: over {MOST_LINKS} entries of {foreign} would have to be linked into its "
                    "working folder; give patterns that name their folders, or give code"
                )


def _entries(folder: str, must_be_readable: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError as error:
        if must_be_readable:
            raise LaunchFailed(f"workdir {folder.rstrip('/')}: {error.strerror}") from None
        return []


def _may_be_opened(entry: os.DirEntry[str], own: str) -> bool:
    """Whether this is a folder that a pattern such as `**/*.pt` can mean, and that leads into no circle."""
    if not entry.is_dir() or entry.name == ".git" or os.path.exists(f"{entry.path}/pyvenv.cfg"):
        return False
    real = os.path.realpath(entry.path)
    is_above_itself = f"{os.path.realpath(os.path.dirname(entry.path))}/".startswith(f"{real.rstrip('/')}/")
    return not is_above_itself and real != own


def make_folders(top: str, path: str, within: str | None) -> None:
    """Make `path` below `top` a real folder, in place of whatever is in the way.

    A link to a folder becomes a folder of links, so that its entries stay in sight. With `within`, that is
    done only for a link that stays in there: a container's other links mean nothing on the node.
    """
    folder = top
    for name in filter(None, path.split("/")):
        folder = f"{folder}/{name}"
        with suppress(FileNotFoundError):
            mode = os.lstat(folder).st_mode
            if stat.S_ISDIR(mode):
                continue
            if stat.S_ISLNK(mode) and _leads_to_folder(folder, within):
                _open_link(folder)
                continue
            os.unlink(folder)
        os.mkdir(folder)


def _leads_to_folder(link: str, within: str | None) -> bool:
    stays = within is None or os.path.realpath(link).startswith(f"{os.path.realpath(within)}/")
    return stays and os.path.isdir(link)


def _open_link(link: str) -> None:
    target = os.path.join("..", os.readlink(link))  # an absolute one stays as it is
    names = os.listdir(link)
    os.unlink(link)
    os.mkdir(link)
    for name in names:
        os.symlink(f"{target}/{name}", f"{link}/{name}")


def clear_way(top: str, path: str, within: str | None) -> str:
    """Make the folders that lead to `path`, and remove what has its name. Returns its whole path."""
    make_folders(top, os.path.dirname(path), within)
    whole = f"{top}/{path}"
    remove_tree(whole)
    return whole


def open_mode(mode: int) -> int:
    """Give the mode with which a container's user, who may be anyone, can change a file or a folder."""
    return 0o777 if mode & 0o100 else 0o666


def move_files(paths: Iterable[str], source: str, target: str) -> None:
    """Move files and links from one container's work folder over another's."""
    for path in paths:
        shutil.move(f"{source}/{path}", clear_way(target, path, within=target))
