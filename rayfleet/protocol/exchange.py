"""The two files through which the scheduler and the provider, both on the head, inform each other.

Each states the whole present situation, so a missed or repeated read does no harm.
"""

import json
import logging
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

from rayfleet.errors import NewerFormat
from rayfleet.storage.versions import Format, Record, from_known_fields

REPORT_FILE = "cloud.json"
ORDERS_FILE = "holds.json"
REPORT = Format("provider's report")
ORDERS = Format("file of orders to the provider")

logger = logging.getLogger(__name__)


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
    """The provider writes this after each listing and each failed launch."""

    listed_at: float  # when the listing began
    machines: list[Machine] = field(default_factory=list)  # one that is absent is confirmed gone
    shortages: dict[str, Shortage] = field(default_factory=dict)  # by node type
    calls: dict[str, int] = field(default_factory=dict)  # by operation, since the provider started
    errors: dict[str, int] = field(default_factory=dict)  # by kind of error

    def write(self, state: Path) -> None:
        REPORT.write(state / REPORT_FILE, asdict(self))

    @classmethod
    def read(cls, state: Path) -> "CloudReport | None":
        """Read the latest report, or give None if there is none that can be used.

        One of a newer format is logged and not raised. After a return to an older release, the scheduler
        must go on to write its orders, or the provider would never get as far as a new report.
        """
        try:
            record = _read(REPORT, state / REPORT_FILE)
        except NewerFormat as refusal:
            _log_once(str(refusal))
            return None
        except (FileNotFoundError, ValueError):  # A power cut can damage it, and it is soon replaced.
            return None
        machines = [from_known_fields(Machine, machine) for machine in record["machines"]]
        shortages = {name: from_known_fields(Shortage, data) for name, data in record["shortages"].items()}
        return from_known_fields(cls, record | {"machines": machines, "shortages": shortages})


@dataclass(frozen=True)
class MachineOrders:
    """The scheduler's orders to the provider. Each is a list of machine ids."""

    busy: list[str] = field(default_factory=list)  # have live attempts: never end these as idle
    terminate: list[str] = field(default_factory=list)  # end now, for good, running or stopped
    stop: list[str] = field(default_factory=list)  # stop, keep the disk, and reuse for nothing else
    resume: list[str] = field(default_factory=list)  # stopped; the next launch of its type starts it

    def write(self, state: Path) -> None:
        ORDERS.write(state / ORDERS_FILE, asdict(self))

    @classmethod
    def read(cls, state: Path) -> "MachineOrders":
        """Read the latest orders, which are empty until the scheduler has written some.

        Raises NewerFormat, or ValueError for a damaged file: taking either for none would end busy machines.
        """
        try:
            return from_known_fields(cls, _read(ORDERS, state / ORDERS_FILE))
        except FileNotFoundError:
            return cls()


def _read(kind: Format, path: Path) -> Record:
    """Read the other side's file. It is migrated in memory only, as its writer may replace it meanwhile."""
    return kind.upgrade(json.loads(path.read_bytes()), path)


@cache
def _log_once(message: str) -> None:
    logger.error("%s", message)
