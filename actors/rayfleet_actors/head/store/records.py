"""What is stored of an action, an attempt and a node. Add fields with defaults; never rename one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from rayfleet.planning.model import Need
from rayfleet.protocol.views import PortView, Progress, SampleView, SliceView, State, Usage
from rayfleet.specs.action import ActionSpec
from rayfleet_actors.protocol.messages import AttemptKey

# What the scheduler means to do with an action once the attempt that it has interrupted is over.
Intent = Literal["stop", "fail", "requeue", "restart"]
Phase = Literal["claiming", "held", "stopping", "stopped", "terminating"]
Leaving = Literal["drain", "stop", "restart", "delete"]


@dataclass(slots=True)
class Attempt:
    number: int
    node: str
    placed_at: float
    need: Need
    slices: list[SliceView] = field(default_factory=list)
    share: float = 0.0
    whole_share: float = 0.0
    price: float | None = None
    simulated: bool = False
    env: dict[str, str] = field(default_factory=dict)
    intent: Intent | None = None
    reason: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    peak: Usage = field(default_factory=Usage)
    container: str | None = None
    ports: list[PortView] = field(default_factory=list)
    healthy: bool | None = None
    progress: Progress | None = None
    notices: list[str] = field(default_factory=list)
    # The agent repeats these, so they are not stored with the rest.
    usage: Usage = field(default_factory=Usage)
    used_by_card: dict[str, int] = field(default_factory=dict)
    samples: list[SampleView] = field(default_factory=list)

    def dump(self) -> str:
        need = _fields(self.need)
        return json.dumps(_fields(self, but=("usage", "used_by_card", "samples")) | {"need": need})

    @classmethod
    def load(cls, text: str) -> "Attempt":
        data = json.loads(text)
        need = Need(**data["need"] | {"models": tuple(data["need"]["models"])})
        return cls(**data | {"need": need})


@dataclass(slots=True)
class Action:
    id: str
    spec_json: str  # kept as text: a hundred thousand parsed specs would not fit in memory
    fingerprint: str  # of the spec as submitted, to recognise a repeated submission
    submitted_at: float
    seq: int = 0
    user: str | None = None
    service: str | None = None
    lease: bool = False
    folder: str | None = None
    path: str | None = None
    after: Sequence[str] = ()
    group_id: str | None = None
    state: State = "pending"
    reason: str | None = None
    number: int = 1  # of the present attempt
    retries_used: int = 0
    quick_ends: int = 0  # in a row; sets the pause before the next attempt
    not_before: float = 0.0
    grown_mib: int | None = None  # `auto`'s size after running out of memory
    same_container: bool = False
    ended_at: float | None = None
    attempt: Attempt | None = None  # the present one, once it is placed

    @property
    def spec(self) -> ActionSpec:
        return _parsed(self.spec_json)

    @property
    def key(self) -> AttemptKey:
        return AttemptKey(self.id, self.number)

    @property
    def placed(self) -> Attempt | None:
        """The attempt that holds resources now."""
        return self.attempt if self.state in ("starting", "running") else None

    def dump(self) -> str:
        return json.dumps(_fields(self, but=("seq", "spec_json", "attempt")))

    @classmethod
    def load(cls, seq: int, spec_json: str, record: str, attempt: str | None) -> "Action":
        present = Attempt.load(attempt) if attempt else None
        return cls(seq=seq, spec_json=spec_json, attempt=present, **json.loads(record))


@dataclass(slots=True)
class Hold:
    """The fleet's hold on one node, from the claim until the node is given back.

    claiming -> held: Ray has placed the claim on a machine.
    held -> stopping -> stopped -> claiming: `nodes stop` and `nodes restart`.
    any -> terminating: deleted, reclaimed or lost; the record stays until the cloud confirms.
    """

    key: str
    type: str
    claim: str
    since: float  # of its phase
    phase: Phase = "claiming"
    claimed_at: float = 0.0
    machine: str | None = None
    hardware: str | None = None  # what its type offered when it was bound
    ip: str | None = None
    name: str | None = None
    kept: bool = False  # added by a user, so not released when empty
    keep_until: float | None = None
    keep_idle: float | None = None
    # It takes nothing new, and this happens once it is empty.
    leaving: Leaving | None = None
    reason: str | None = None

    def dump(self) -> dict[str, Any]:
        return _fields(self)


def _fields(record: Any, but: tuple[str, ...] = ()) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__slots__ if name not in but}


@lru_cache(maxsize=512)
def _parsed(spec_json: str) -> ActionSpec:
    return ActionSpec.parse(json.loads(spec_json))
