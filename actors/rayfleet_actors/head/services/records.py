"""What is stored of a service. Fields may be added, with defaults, but never renamed."""

from dataclasses import asdict, dataclass, field
from typing import Any

from rayfleet.errors import StoreError
from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.protocol.messages import Submitter

_FORMAT = 1


@dataclass
class Version:
    number: int
    spec: ServiceSpec
    user: str | None
    submitter: Submitter
    deployed_at: float
    failure: str | None = None  # why it was given up
    crashes: int = 0  # of its replicas, in a row
    crashed_at: float = 0.0
    crash: str | None = None  # the latest

    def dump(self) -> dict[str, Any]:
        return {**vars(self), "spec": self.spec.dump(), "submitter": asdict(self.submitter)}

    @classmethod
    def load(cls, data: dict[str, Any]) -> "Version":
        parsed = {"spec": ServiceSpec.parse(data["spec"]), "submitter": Submitter(**data["submitter"])}
        return cls(**{**data, **parsed})


@dataclass
class Slot:
    """A replica. It is stored before its action is submitted, so none is ever lost track of."""

    version: int
    readiness: str | None
    retired_at: float | None = None  # since when it takes no new request


@dataclass
class Record:
    name: str
    owner: str | None
    created_at: float
    sealed_token: str
    token_digest: str
    serving: Version | None = None
    trial: Version | None = None  # newer, and not ready yet or given up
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
    def candidate(self) -> Version | None:
        return self.trial if self.trial and not self.trial.failure else None

    def dump(self) -> dict[str, Any]:
        return {
            **vars(self),
            "format": _FORMAT,
            "serving": self.serving and self.serving.dump(),
            "trial": self.trial and self.trial.dump(),
            "slots": {id: asdict(slot) for id, slot in self.slots.items()},
            "ended": list(self.ended),
        }

    @classmethod
    def load(cls, stored: dict[str, Any]) -> "Record":
        data = dict(stored)
        if data.pop("format") != _FORMAT:
            raise StoreError(f"The service {data['name']} was stored by a newer rayfleet; install that one.")
        for name in ("serving", "trial"):
            data[name] = data[name] and Version.load(data[name])
        data["slots"] = {id: Slot(**slot) for id, slot in data["slots"].items()}
        data["ended"] = list(data["ended"])
        return cls(**data)
