"""The node as a whole: its size, its disks, and whether it is too full to take more."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from rayfleet.protocol.views import DiskView
from rayfleet.specs.settings import FleetSettings
from rayfleet.specs.units import MIB, format_mib


def read_disks(paths: Iterable[Path]) -> list[DiskView]:
    """Measure each filesystem once. As in `df`, blocks that are kept for root count for nothing."""
    disks: dict[int, DiskView] = {}
    for path in paths:
        for existing in (path, *path.parents):
            try:
                device = os.stat(existing).st_dev
                usage = shutil.disk_usage(existing)
            except OSError:
                continue
            total = (usage.used + usage.free) // MIB
            free = usage.free // MIB
            disks.setdefault(device, DiskView(path=str(path), total_mib=total, free_mib=free))
            break
    return list(disks.values())


def kernels_kills() -> int:
    """Count the processes that the kernel has killed for lack of memory since the boot."""
    with suppress(OSError, ValueError):
        words = Path("/proc/vmstat").read_text().split()
        return int(words[words.index("oom_kill") + 1])
    return 0


def share_used(disk: DiskView) -> float:
    return 1 - disk["free_mib"] / disk["total_mib"] if disk["total_mib"] else 0


def disk_problem(disk: DiskView, settings: FleetSettings) -> str | None:
    full = share_used(disk)
    if full <= settings.disk_threshold:
        return None
    return (
        f"the disk of {disk['path']} is {full:.0%} full ({format_mib(disk['free_mib'])} free); "
        f"free some space, or raise provider.fleet.disk_threshold from {settings.disk_threshold:g}"
    )


def node_problem(memory_used: float, disks: Sequence[DiskView], settings: FleetSettings) -> str | None:
    """Say why the node takes no new action, if so. `memory_used` is a fraction."""
    if memory_used > settings.memory_threshold:
        return (
            f"its memory is {memory_used:.0%} in use; wait for some to be freed, "
            f"or raise provider.fleet.memory_threshold from {settings.memory_threshold:g}"
        )
    return next(filter(None, (disk_problem(disk, settings) for disk in disks)), None)
