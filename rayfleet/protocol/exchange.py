"""The two files through which the scheduler and the provider, both on the head, inform each other.

Each states the whole present situation, so a missed or repeated read does no harm.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rayfleet.storage.files import replace_file

_FORMAT = 1


@dataclass(frozen=True)
class Machine:
    id: str
    type: str
    head: bool = False
    stopped: bool = False
    private_ip: str | None = None
    public_ip: str | None = None
    zone: str | None = None
    launched_at: float | None = None  # when this spell of billing began


@dataclass(frozen=True)
class Shortage:
    cause: str  # the cloud's own words
    until: float


@dataclass(frozen=True)
class CloudReport:
    """From the provider, after each listing and each failed launch."""

    listed_at: float  # when the listing began
    machines: list[Machine] = field(default_factory=list)  # one that is absent is confirmed gone
    shortages: dict[str, Shortage] = field(default_factory=dict)  # by node type
    calls: dict[str, int] = field(default_factory=dict)  # by operation, since the provider started
    errors: dict[str, int] = field(default_factory=dict)  # by kind of error

    def write(self, state: Path) -> None:
        _write(state / "cloud.json", asdict(self))

    @classmethod
    def read(cls, state: Path) -> "CloudReport | None":
        if (data := _read(state / "cloud.json")) is None:
            return None
        data["machines"] = [Machine(**machine) for machine in data["machines"]]
        data["shortages"] = {name: Shortage(**value) for name, value in data["shortages"].items()}
        return cls(**data)


@dataclass(frozen=True)
class MachineOrders:
    """From the scheduler. Each list holds machine ids."""

    busy: list[str] = field(default_factory=list)  # have live attempts: never end these as idle
    terminate: list[str] = field(default_factory=list)  # end now, for good, running or stopped
    stop: list[str] = field(default_factory=list)  # stop, keep the disk, and reuse for nothing else
    resume: list[str] = field(default_factory=list)  # stopped; the next launch of its type starts it

    def write(self, state: Path) -> None:
        _write(state / "holds.json", asdict(self))

    @classmethod
    def read(cls, state: Path) -> "MachineOrders":
        return cls(**(_read(state / "holds.json") or {}))


def _write(path: Path, data: dict[str, Any]) -> None:
    replace_file(path, json.dumps({"format": _FORMAT, **data}).encode())


def _read(path: Path) -> dict[str, Any] | None:
    try:
        data: dict[str, Any] = json.loads(path.read_bytes())
    except (FileNotFoundError, json.JSONDecodeError):  # the latter after a power cut; it is soon rewritten
        return None
    return data if data.pop("format") == _FORMAT else None
