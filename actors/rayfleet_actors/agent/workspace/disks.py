"""The disks on which a node keeps workspaces and inputs, and its folders on them."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.workspace import places

# Where cloud images and administrators mount disks that are meant for data.
_DATA_MOUNTS = ("/mnt", "/data", "/scratch", "/raid", "/local", "/nvme", "/ephemeral", "/opt/dlami")
ON_EVERY_MACHINE = "/var/tmp"
INPUTS = "inputs"


class Disk(NamedTuple):
    root: str  # this node's own folder
    shared: str  # where the places on this disk are; its path does not depend on the node

    @property
    def inputs(self) -> str:
        return f"{self.root}/{INPUTS}"


def data_disks() -> list[str]:
    """List the disks that are meant for data: those in `RAYFLEET_WORKSPACE_DISKS`, or the usual mounts."""
    if (named := os.environ.get("RAYFLEET_WORKSPACE_DISKS")) is not None:
        return [path for path in named.split(os.pathsep) if path]
    if os.path.exists("/.dockerenv"):  # a sibling container could not mount what we see
        return []
    mounts = {disk.device: disk.mountpoint for disk in psutil.disk_partitions()}
    return [path for path in mounts.values() if path.startswith(_DATA_MOUNTS)]


def common_parent(folder: NodeFolder, local_cloud: bool) -> str:
    """Name a folder that has the same path on all of a cluster's nodes."""
    if named := os.environ.get("RAYFLEET_WORKSPACE_HOME"):
        return named
    # Where Ray runs in Docker, only the folder of the nodes has one path inside and outside its container.
    if local_cloud or "RAYFLEET_NODES" in os.environ:
        return os.path.dirname(folder.state)
    return ON_EVERY_MACHINE


def own_root(folder: NodeFolder) -> str:
    return f"{folder.root}/workspaces"


def _shared_links(folder: NodeFolder) -> str:
    return f"{folder.root}/shared"  # links to the folders of places, for the teardown


def shared_folders(folder: NodeFolder) -> list[str]:
    return [os.readlink(link) for link in Path(_shared_links(folder)).glob("*")]


def open_shared(folder: NodeFolder, cluster: str, parent: str) -> str | None:
    """Make the cluster's folder of places in `parent`. If another user has its name, ours gets a suffix."""
    plain = f"{os.path.realpath(parent)}/{places.SHARED_PREFIX}{cluster}"
    for shared in (plain, f"{plain}-{os.geteuid()}"):
        try:
            places.make_private(shared)
        except OSError:
            continue
        known = shared_folders(folder)
        if shared not in known:
            os.makedirs(_shared_links(folder), exist_ok=True)
            os.symlink(shared, f"{_shared_links(folder)}/{len(known)}")
        return shared
    return None


def open_disks(folder: NodeFolder, cluster: str, common: str | None, others: list[str]) -> list[Disk]:
    """Make the node's folders: on the disk of its state, and on each other that it may write to."""
    roots = {own_root(folder): os.path.dirname(folder.state)}
    os.makedirs(own_root(folder), mode=0o700, exist_ok=True)
    for index, mount in enumerate(others):
        root = os.path.abspath(f"{mount}/rayfleet-{folder.mark}")
        with suppress(OSError):  # not ours to write to
            Path(root).mkdir(mode=0o700, exist_ok=True)
            roots[root] = mount
            os.makedirs(folder.other_disks, exist_ok=True)
            os.symlink(root, f"{folder.other_disks}/{index}")

    def shared_beside(root: str) -> str:
        if common and places.on_one_mount(root, common):
            return common
        nearby = places.on_one_mount(root, roots[root]) and open_shared(folder, cluster, roots[root])
        shared = nearby or open_shared(folder, cluster, folder.root if root == own_root(folder) else root)
        assert shared  # nobody else can write to the node's own folders
        return shared

    return [Disk(root, shared_beside(root)) for root in roots]


class AgingGuard:
    """Keeps systemd-tmpfiles, which skips a locked folder, from removing a long action's older files."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def renew(self) -> None:
        """Lock the folder. It may have been removed while it was empty, and made again."""
        with suppress(OSError):
            descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            self.close()
            self._descriptor = descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
