"""Where the node reaches a container's ports. A rootless engine's bridge is in a network of its own."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from rayfleet.errors import Conflict
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.launchers.ports import EVERYWHERE, LOOPBACK

_LISTENING = "0A"  # a socket's state in /proc/net/tcp


def address_of(job: Job, container: dict[str, Any] | None, port: int) -> tuple[str, int]:
    """Find a port of an inspected container. Raises Conflict if it is plain that nothing would answer."""
    network = container["NetworkSettings"] if container else {}
    bridge = network.get("Networks", {}).get("bridge")
    if not (container and bridge):
        return LOOPBACK, port
    if not job.facts.get("rootless"):
        # Its own address rather than the published port, on which Docker accepts what nobody will answer.
        return bridge["IPAddress"] or LOOPBACK, port
    published = (network["Ports"] or {}).get(f"{port}/tcp")
    if not published:
        raise Conflict(f"Rootless Docker reaches only published ports; add {port} to the action's ports.")
    if not _listens(container["State"]["Pid"], port):
        raise Conflict("The action does not listen on that port; see its logs.")
    host = published[0]["HostIp"]
    return LOOPBACK if host == EVERYWHERE else host, int(published[0]["HostPort"])


def _listens(pid: int, port: int) -> bool:
    """Whether anything in a process's network listens on a port. If that cannot be seen, it may."""
    lines: list[str] = []
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            lines += Path(f"/proc/{pid}/net/{table}").read_text().splitlines()
    sockets = map(str.split, lines)
    return not lines or any(
        local.endswith(f":{port:04X}") and state == _LISTENING for _, local, _, state, *_ in sockets
    )
