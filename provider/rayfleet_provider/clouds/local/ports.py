"""A local cluster's ports. It keeps them for life, so that a new head is found where the old was."""

import json
import random
import socket
from pathlib import Path

from rayfleet.storage.files import replace_file
from rayfleet_provider.errors import NoCapacity
from rayfleet_provider.node.shell import Ports

_FILE = "ports.json"
_FORMAT = 1
_NAMES = ("ray", "dashboard", "api", "gateway", "autoscaler_metrics", "dashboard_metrics")
_RANGE = range(10_000, 20_000)  # below the ports that the kernel hands out, and below those of actions


def reserve(root: Path) -> None:
    if (root / _FILE).exists():
        return
    taken = {port for file in root.parent.glob(f"*/{_FILE}") for port in read(file.parent).values()}
    free = (
        port for port in random.SystemRandom().sample(_RANGE, 500) if port not in taken and _is_free(port)
    )
    ports = dict(zip(_NAMES, free, strict=False))
    if len(ports) < len(_NAMES):
        raise NoCapacity(f"too few ports are free between {_RANGE.start} and {_RANGE.stop}")
    if Ports.dashboard not in taken and _is_free(Ports.dashboard):
        ports["dashboard"] = Ports.dashboard  # where `ray job submit` looks
    replace_file(root / _FILE, json.dumps({"format": _FORMAT, "ports": ports}).encode(), durable=True)


def read(root: Path) -> dict[str, int]:
    ports: dict[str, int] = json.loads((root / _FILE).read_bytes())["ports"]
    return ports


def release(root: Path) -> None:
    (root / _FILE).unlink(missing_ok=True)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
