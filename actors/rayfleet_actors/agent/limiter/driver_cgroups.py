"""The cgroups on which NVIDIA's driver keeps its limits: one for each action, at the top of the hierarchy."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")  # the driver supports no other
DMEM = "dmem"  # the kernel keeps the limits
MISC = "misc"  # the driver keeps them, on a kernel that lacks the first


class NoDriverLimit(Exception):
    """The driver's limit cannot be used here. The message says why."""


def cgroup_of(mark: str, action: str) -> Path:
    """Name an action's cgroup. Its attempts share the name, as a restarted container keeps its parent.

    It is also a valid name for a slice, which Docker needs under systemd. There a dash would mean nesting.
    """
    digest = hashlib.blake2s(action.encode(), digest_size=8).hexdigest()
    return MOUNT / f"{_prefix(mark)}{digest}.slice"


def own_cgroup() -> Path:
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return MOUNT / next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), "")


def cgroups_of_node(mark: str) -> list[Path]:
    return list(MOUNT.glob(f"{_prefix(mark)}*.slice"))


def _prefix(mark: str) -> str:
    return f"rayfleet_{mark[:8]}_"


def controller() -> str:
    """Return the controller by which the driver finds a process's cgroup. Raises NoDriverLimit."""
    if os.geteuid() != 0:
        raise NoDriverLimit("the node's user is not root")
    listing = MOUNT / "cgroup.controllers"
    if not listing.exists():
        raise NoDriverLimit("the node does not use cgroup v2")
    if (MOUNT / "cgroup.type").exists():  # which the machine's own root lacks
        raise NoDriverLimit("the node runs in a container")
    available = listing.read_text().split()
    for name in (DMEM, MISC):
        if name in available:
            return name
    raise NoDriverLimit("the kernel has neither the dmem nor the misc controller")


def enable_controller() -> None:
    """Give new cgroups the controller. Without it, the driver can accept a limit and never apply it."""
    (MOUNT / "cgroup.subtree_control").write_text(f"+{controller()}")


def below(cgroup: Path) -> list[Path]:
    return [child for child in cgroup.iterdir() if child.is_dir()]


def is_populated(cgroup: Path) -> bool:
    return "populated 1" in (cgroup / "cgroup.events").read_text()


def remove(cgroup: Path) -> None:
    """Remove an empty cgroup, with any that its processes made inside it."""
    for parent, _, _ in os.walk(cgroup, topdown=False):
        with suppress(FileNotFoundError):
            os.rmdir(parent)
