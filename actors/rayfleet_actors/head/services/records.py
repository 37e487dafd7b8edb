"""What is stored of a service. A field may be added with a default; any other change needs a migration."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rayfleet.storage.versions import Format
from rayfleet_actors.head.stored import Reader, StoredSpec
from rayfleet_actors.protocol.messages import Submitter

SHELF = "services"
_CRASHES_FORGOTTEN_AFTER = 600


@dataclass
class Version:
    number: int
    spec: StoredSpec
    user: str | None
    submitter: Submitter
    deployed_at: float
    failure: str | None = None  # why it was given up
    crashes: int = 0  # of its replicas, in a row
    crashed_at: float = 0.0
    crash: str | None = None  # the latest
    halted: str | None = None  # why it gets no more replicas

    @property
    def given_up(self) -> bool:
        return self.failure is not None

    def recent_crashes(self, now: float) -> int:
        return self.crashes if now - self.crashed_at <= _CRASHES_FORGOTTEN_AFTER else 0

    def new_slot(self, now: float) -> "Slot":
        return Slot(
            self.number,
            self.spec.readiness,
            keep_prefix=self.spec.keep_prefix,
            crashes_before=self.recent_crashes(now),
        )

    def dump(self) -> dict[str, Any]:
        return {**vars(self), "spec": self.spec.dump(), "submitter": asdict(self.submitter)}


@dataclass
class Slot:
    """A replica. It is stored before its action is submitted, so none is ever lost track of."""

    version: int
    readiness: str | None
    retired_at: float | None = None  # since when it takes no new request
    keep_prefix: bool = False
    crashes_before: int = 0  # in a row, of the replicas that it follows; 0 once it has been steady


@dataclass
class Record:
    name: str
    owner: str | None
    created_at: float
    sealed_token: str
    token_digest: str
    serving: Version | None = None
    trial: Version | None = None  # newer, and not ready yet or given up
    previous: Version | None = None  # to go back to, until the serving version is established
    versions: int = 0
    desired: int = 0
    handover: int = 0  # the most replicas that the serving version needs before the last older one goes
    settling: bool = False  # the serving version has yet to reach its initial scale
    deleted: bool = False  # it is kept until its replicas have ended
    slots: dict[str, Slot] = field(default_factory=dict)  # by action id, oldest first
    ended: list[str] = field(default_factory=list)  # the latest replicas to end, for their logs

    @property
    def current(self) -> Version:
        """The version whose settings are in force."""
        version = self.serving or self.trial
        assert version is not None
        return version

    @property
    def latest(self) -> Version:
        return self.trial or self.current

    @property
    def candidate(self) -> Version | None:
        """The version on trial, unless it was given up."""
        return self.trial if self.trial and not self.trial.given_up else None

    @property
    def known_versions(self) -> list[Version]:
        return [version for version in (self.serving, self.trial) if version]

    @property
    def kept_versions(self) -> list[Version]:
        """The versions that may yet get a replica, and so need their code and inputs."""
        return [*self.known_versions, *filter(None, [self.previous])]

    def limit_times_to(self, now: float) -> None:
        """Mend times that were stored before the clock was set back, which would put off their deadlines."""
        for version in self.kept_versions:
            version.deployed_at = min(version.deployed_at, now)
            version.crashed_at = min(version.crashed_at, now)
        for slot in self.slots.values():
            if slot.retired_at is not None:
                slot.retired_at = min(slot.retired_at, now)

    def copy(self) -> "Record":
        """Make a copy that can be changed without touching this one."""
        return replace(
            self,
            serving=replace(self.serving) if self.serving else None,
            trial=replace(self.trial) if self.trial else None,
            previous=replace(self.previous) if self.previous else None,
            slots={id: replace(slot) for id, slot in self.slots.items()},
            ended=list(self.ended),
        )

    def dump(self) -> dict[str, Any]:
        nested = {
            "serving": self.serving.dump() if self.serving else None,
            "trial": self.trial.dump() if self.trial else None,
            "previous": self.previous.dump() if self.previous else None,
            "slots": {id: asdict(slot) for id, slot in self.slots.items()},
            "ended": list(self.ended),
        }
        return _FORMAT.stamp(vars(self) | nested)


_FORMAT = Format("record")
_READER = Reader(_FORMAT, Record)


def load_record(name: str, stored: object) -> Record:
    """Load what `dump` gave, in this release or an earlier one, or raise Unreadable."""
    where = f"of the service {name}"
    record = _READER.load(stored, where)
    if not record.known_versions:
        raise _READER.damaged(where, "it has no version")
    return record
