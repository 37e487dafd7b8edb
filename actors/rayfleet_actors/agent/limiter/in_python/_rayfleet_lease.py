"""Has a worker of Ray's join its lease before it runs anything, or keep off the cards if there is none."""

import os
import resource
import sys
import zlib
from contextlib import suppress

_SOFT_CAPS = (
    "RAYFLEET_CAP_MARK",
    "RAYFLEET_CAP_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
)


def join() -> None:
    lease = os.environ.get("RAYFLEET_ACTION_ID", "")
    try:
        with open(os.environ["RAYFLEET_LEASE_FILE"]) as file:
            tag, cgroup = file.read().splitlines()
    except FileNotFoundError:
        _keep_off_the_cards(lease)
        return
    except PermissionError:  # a child under another user, which has joined by inheritance
        return
    _drop_caps_of_another(lease)
    _take_tag(int(tag))
    if cgroup:
        with suppress(OSError), open(f"{cgroup}/cgroup.procs", "w") as members:
            members.write("0")


def _keep_off_the_cards(lease: str) -> None:
    """Ray repeats a task that was killed with its lease, and passes a task's variables on to other nodes."""
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print(f"rayfleet: no card is visible, as lease {lease} has ended or is elsewhere", file=sys.stderr)


def _drop_caps_of_another(lease: str) -> None:
    """A lease that was taken from inside another inherits that one's variables, which Ray cannot unset."""
    mark = os.environ.get("RAYFLEET_CAP_MARK")
    if mark and mark != str(zlib.crc32(lease.encode())):
        for name in _SOFT_CAPS:
            os.environ.pop(name, None)


def _take_tag(tag: int) -> None:
    """Take it as `supervisor.family` describes. Some desktops cap the first of the two limits."""
    is_capped = resource.getrlimit(resource.RLIMIT_RTTIME)[1] != resource.RLIM_INFINITY
    limit = resource.RLIMIT_RSS if is_capped else resource.RLIMIT_RTTIME
    with suppress(OSError, ValueError):
        resource.setrlimit(limit, (tag, resource.getrlimit(limit)[1]))
