"""Ray's temporary folder. Its sockets need a short path, so a process reaches it by a link in /tmp."""

import glob
import os
import secrets
from contextlib import suppress
from pathlib import Path

from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.workspace import disks
from rayfleet_actors.agent.workspace.workspaces import Workspace

_PREFIX = "/tmp/rayfleet.ray."


def new_path() -> str:
    return _PREFIX + secrets.token_hex(4)


def storage_of(workspace: Workspace) -> str:
    """Ray's logs and spilled objects lie beside the workspace, which is on the disk with most room."""
    return f"{workspace.path}.ray"


def remove_links(folder: NodeFolder) -> None:
    """Remove the links into the disks of a node whose actions were killed."""
    roots = {disks.own_root(folder), *map(os.readlink, Path(folder.other_disks).glob("*"))}
    for link in glob.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if os.path.dirname(os.readlink(link)) in roots:
                os.unlink(link)
