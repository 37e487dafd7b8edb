"""Times that stay right when the node's clock is set, even if the agent restarts meanwhile.

The monotonic clock is the same for all processes of one boot, so a reading of it can be stored with the boot.
"""

import time
from functools import cache
from typing import NamedTuple


@cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


class Stamp(NamedTuple):
    boot: str
    monotonic: float


def stamp(monotonic: float) -> Stamp:
    return Stamp(boot_id(), monotonic)


def monotonic_of(at: float, stamped: Stamp | None = None) -> float:
    """Give a time of day on the monotonic clock: by its stamp if that is of this boot, or else by its age."""
    if stamped and stamped.boot == boot_id():
        return stamped.monotonic
    return time.monotonic() + at - time.time()
