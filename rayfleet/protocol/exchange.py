"""The two files through which the scheduler and the provider, both on the head, inform each other.

Each states the whole present situation, so a missed or repeated read does no harm.
"""

import json
import logging
import time
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path

from rayfleet.errors import NewerFormat
from rayfleet.storage.versions import Format, Record, from_known_fields

REPORT_FILE = "cloud.json"
ORDERS_FILE = "holds.json"
REPORT = Format("provider's report")
ORDERS = Format("file of orders to the provider")

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError)  # what reading a damaged report can raise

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
class _Moment:
    """One moment, on a writer's own clock and on the monotonic one that all processes of a boot share."""

    at: float
    monotonic: float
    boot: str

    @classmethod
    def now(cls, at: float) -> "_Moment":
        return cls(at, time.monotonic(), _BOOT_ID.read_text().strip())

    def lead_over(self, other: "_Moment") -> float:
        """Say how far this moment's clock is ahead of the other's. Across a reboot that cannot be told."""
        if self.boot != other.boot:
            return 0.0
        return (self.at - self.monotonic) - (other.at - other.monotonic)


@dataclass(frozen=True)
class CloudReport:
    """The provider writes this after each listing and each failed launch."""

    listed_at: float  # when the listing began
    machines: list[Machine] = field(default_factory=list)  # one that is absent is confirmed gone
    shortages: dict[str, Shortage] = field(default_factory=dict)  # by node type
    calls: dict[str, int] = field(default_factory=dict)  # by operation, since the provider started
    errors: dict[str, int] = field(default_factory=dict)  # by kind of error
    capped: dict[str, str] = field(default_factory=dict)  # by type: a launch that the cap has just refused

    def write(self, state: Path, now: float | None = None) -> None:
        """Write the report. `now` is the time on the clock that `listed_at` and each `until` refer to."""
        written = None if now is None else asdict(_Moment.now(now))
        REPORT.write(state / REPORT_FILE, asdict(self) | {"written": written})

    @classmethod
    def read(cls, state: Path, now: float | None = None) -> "CloudReport | None":
        """Read the latest report, or give None if there is none that can be used.

        With `now`, `listed_at` and each `until` are moved to the reader's clock, so that it does not matter
        if the machine's clock has been set since either side started.

        One of a newer format is logged and not raised. After a return to an older release, the scheduler
        must go on to write its orders, or the provider would never get as far as a new report.
        """
        try:
            return cls._of(_read(REPORT, state / REPORT_FILE), now)
        except NewerFormat as refusal:
            _log_once(str(refusal))
            return None
        except (FileNotFoundError, *_DAMAGE):  # A power cut can damage it, and it is soon replaced.
            return None

    @classmethod
    def _of(cls, record: Record, now: float | None) -> "CloudReport":
        machines = [from_known_fields(Machine, machine) for machine in record["machines"]]
        shortages = {name: from_known_fields(Shortage, data) for name, data in record["shortages"].items()}
        report = from_known_fields(cls, record | {"machines": machines, "shortages": shortages})
        if now is None or not record.get("written"):
            return report
        written = from_known_fields(_Moment, record["written"])
        return report._later_by(_Moment.now(now).lead_over(written))

    def _later_by(self, seconds: float) -> "CloudReport":
        shortages = {name: replace(each, until=each.until + seconds) for name, each in self.shortages.items()}
        return replace(self, listed_at=self.listed_at + seconds, shortages=shortages)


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
            orders = from_known_fields(cls, _read(ORDERS, state / ORDERS_FILE))
        except FileNotFoundError:
            return cls()
        for name, ids in vars(orders).items():
            if not (isinstance(ids, list) and all(isinstance(id, str) for id in ids)):
                raise ValueError(f"{name} is not a list of machines")
        return orders


def _read(kind: Format, path: Path) -> Record:
    """Read the other side's file. It is migrated in memory only, as its writer may replace it meanwhile."""
    return kind.upgrade(json.loads(path.read_bytes()), path)


@cache
def _log_once(message: str) -> None:
    logger.error("%s", message)
