"""A local cluster's ports. It keeps them for life, so that a new head is found where the old was."""

import contextlib
import random
import socket
from pathlib import Path

from pydantic import BaseModel

from rayfleet.errors import NewerFormat
from rayfleet.storage.versions import Format
from rayfleet_provider.errors import NoCapacity, UnreadableRecord
from rayfleet_provider.node.shell import Ports

FORMAT = Format("record of ports")

_FILE = "ports.json"
_NAMES = ("ray", "dashboard", "api", "gateway", "autoscaler_metrics", "dashboard_metrics")
_RANGE = range(10_000, 20_000)  # below the ports that the kernel hands out, and below those of actions


class _Record(BaseModel):
    ports: dict[str, int]


def reserve(root: Path) -> None:
    """Choose the cluster's ports, unless it has them."""
    if (root / _FILE).exists():
        read(root)  # refuses an unreadable record before a node is made
        return
    taken = _of_other_clusters(root)
    candidates = random.SystemRandom().sample(_RANGE, 500)
    free = (port for port in candidates if port not in taken and _is_free(port))
    ports = dict(zip(_NAMES, free, strict=False))
    if len(ports) < len(_NAMES):
        raise NoCapacity(f"too few ports are free between {_RANGE.start} and {_RANGE.stop}")
    if Ports.dashboard not in taken and _is_free(Ports.dashboard):
        ports["dashboard"] = Ports.dashboard  # where `ray job submit` looks
    FORMAT.write(root / _FILE, {"ports": ports}, durable=True)


def _of_other_clusters(root: Path) -> set[int]:
    taken: set[int] = set()
    for file in root.parent.glob(f"*/{_FILE}"):
        with contextlib.suppress(UnreadableRecord):  # the ports that it is using fail `_is_free`
            taken.update(read(file.parent).values())
    return taken


def read(root: Path) -> dict[str, int]:
    file = root / _FILE
    try:
        return _Record.model_validate(FORMAT.read(file)).ports
    except NewerFormat as error:
        raise UnreadableRecord(str(error)) from None
    except ValueError:
        advice = "Restore it; or delete it and take the cluster down, which loses its history."
        raise UnreadableRecord(f"{file} is damaged. {advice}") from None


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
