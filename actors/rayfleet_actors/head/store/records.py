"""What is stored of an action and an attempt.

The records are frozen: each kind has one owner in the scheduler, which alone changes it. Unknown keys are
ignored when a record is loaded, so a new field with a default needs no migration.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

from typing_extensions import TypedDict

from rayfleet.planning.model import ALL_CARDS, Need
from rayfleet.planning.needs import need_of
from rayfleet.protocol.views import (
    EndingCode,
    LimitInForce,
    LossView,
    PortView,
    Progress,
    ReasonCode,
    SampleView,
    SliceView,
    State,
    Usage,
)
from rayfleet.specs.action import ActionSpec
from rayfleet_actors.head.store.ray_records import Crew, Worker
from rayfleet_actors.head.store.record_fields import checked, fields_of
from rayfleet_actors.head.store.rows import ActionRow, AttemptRow
from rayfleet_actors.protocol.messages import AttemptKey

# What the scheduler means to do with an action once the attempt that it has interrupted is over.
Intent = Literal["stop", "fail", "requeue", "restart"]

_UNREADABLE = "its stored record cannot be read"

# These are only shown, so a bad value in one of them is dropped and costs no attempt.
_FOR_DISPLAY = {
    *("reason", "reason_code", "peak", "ports", "progress", "notices", "lost", "gpu_limit", "placement_note"),
}
_LONGEST_COMPLAINT = 300
_OF_PARTS = ("parent", "worker", "rank")  # few actions have these, so they are stored only if set


class Kept(TypedDict):
    """How an attempt has failed, and until when its agent keeps it open."""

    until: float
    code: EndingCode
    reason: str
    exit_code: int | None


@dataclass(frozen=True, slots=True)
class Attempt:
    """One run of an action, from its placement on."""

    number: int
    node: str
    placed_at: float
    need: Need
    slices: list[SliceView] = field(default_factory=list)
    share: float = 0.0
    whole_share: float = 0.0
    price: float | None = None
    simulated: bool = False
    spot: bool = False
    placement_note: str | None = None  # the planner's
    env: dict[str, str] = field(default_factory=dict)
    intent: Intent | None = None
    reason: str | None = None
    reason_code: EndingCode | None = None
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    peak: Usage = field(default_factory=Usage)
    gpu_limit: LimitInForce | None = None
    wanted_mib: int | None = None  # on one card, had the allocation that its hard limit refused been made
    container: str | None = None
    ports: list[PortView] = field(default_factory=list)
    healthy: bool | None = None
    progress: Progress | None = None
    notices: list[str] = field(default_factory=list)
    lost: LossView | None = None
    kept: Kept | None = None
    unsaved_until: float | None = None  # while its node is kept for outputs that cannot be saved
    discard: bool = False  # its owner gives up such outputs
    crew: Crew | None = None  # if it heads a Ray cluster
    unreadable: str | None = None  # the stored text that this stands in for; its slices are unknown
    # The agent repeats these, so they are not stored with the rest.
    usage: Usage = field(default_factory=Usage)
    used_by_card: dict[str, int] = field(default_factory=dict)
    samples: list[SampleView] = field(default_factory=list)

    @property
    def kept_until(self) -> float | None:
        """The end of its keeping, unless that is being cut short."""
        return self.kept["until"] if self.kept and self.intent is None else None

    def dump(self) -> str:
        fields = fields_of(self, but=("usage", "used_by_card", "samples"))
        fields["need"] = fields_of(self.need)
        fields["crew"] = self.crew and asdict(self.crew)
        if self.need.gpus == ALL_CARDS:
            fields["need"]["gpus"] = "all"  # the planner's number for it is no part of the format
        return json.dumps(fields)

    @classmethod
    def load(cls, text: str) -> "Attempt":
        """Read a stored attempt. Raises ValueError if it cannot be read."""
        stored = _object(text)
        need = stored.get("need")
        if isinstance(need, dict) and need.get("gpus") == "all":
            need["gpus"] = ALL_CARDS
        return checked(cls, stored, _FOR_DISPLAY)

    @classmethod
    def stand_in(cls, row: AttemptRow) -> "Attempt":
        """Build an attempt from a row's columns, as its record cannot be read. That text is kept."""
        return cls(
            row.number,
            row.node,
            row.placed_at,
            Need(milli_cpus=0),
            share=row.share,
            whole_share=row.whole_share,
            price=row.price,
            reason=_UNREADABLE,
            reason_code="unreadable_record",
            ended_at=row.ended_at,
            unreadable=_as_text(row.record),
        )


@dataclass(frozen=True, slots=True)
class Setbacks:
    """What has cut an action's attempts short since one last ended by itself."""

    losses: int = 0  # without notice, since it last made progress
    all_losses: int = 0
    lost_at: float = 0.0
    faults: int = 0  # of its nodes


NO_SETBACKS = Setbacks()


@dataclass(frozen=True, slots=True)
class Action:
    id: str
    spec_json: str  # kept as text: a hundred thousand parsed specs would not fit in memory
    fingerprint: str  # of the spec as submitted, to recognise a repeated submission
    submitted_at: float
    seq: int = 0
    user: str | None = None
    service: str | None = None
    lease: bool = False
    of_executor: bool = False  # a worker that, like a lease, lasts only while its owner keeps it
    folder: str | None = None
    path: str | None = None
    after: tuple[str, ...] = ()
    group_id: str | None = None
    parent: str | None = None  # the action of which it is part, as a worker or as a further rank
    worker: Worker | None = None
    rank: int | None = None  # among those that `nodes` has made
    state: State = "pending"
    reason: str | None = None
    reason_code: ReasonCode | None = None
    number: int = 1  # of the present attempt
    retries_used: int = 0
    quick_ends: int = 0  # in a row; sets the pause before the next attempt
    not_before: float = 0.0
    setbacks: Setbacks = NO_SETBACKS
    grown_mib: int | None = None  # `auto`'s size after running out of memory
    same_container: bool = False
    ended_at: float | None = None
    unreadable: str | None = None  # the stored text that this stands in for
    attempt: Attempt | None = None  # the present one, once it is placed

    @property
    def spec(self) -> ActionSpec:
        """Its spec, or an empty one if that is unusable, which `spec_defect` then explains."""
        return _read_spec(self.spec_json)[0]

    @property
    def spec_defect(self) -> str | None:
        return _read_spec(self.spec_json)[1]

    @property
    def defect(self) -> str | None:
        """Why it cannot be run as it is stored, if it cannot."""
        if self.unreadable is not None:
            return _UNREADABLE
        attempt_readable = self.attempt is not None and self.attempt.unreadable is None
        if self.state in ("starting", "running") and not attempt_readable:
            return "the stored record of its attempt cannot be read"
        return self.spec_defect

    @property
    def key(self) -> AttemptKey:
        return AttemptKey(self.id, self.number)

    @property
    def placed(self) -> Attempt | None:
        """The attempt that holds resources now."""
        return self.attempt if self.state in ("starting", "running") else None

    def dump(self) -> str:
        fields = fields_of(self, but=("seq", "spec_json", "attempt", "setbacks", *_OF_PARTS))
        fields |= {name: getattr(self, name) for name in _OF_PARTS if getattr(self, name) is not None}
        if self.worker:
            fields["worker"] = asdict(self.worker)
        if self.setbacks != NO_SETBACKS:
            fields["setbacks"] = fields_of(self.setbacks)
        return json.dumps(fields)

    @classmethod
    def load(cls, seq: int, spec_json: str, record: str, attempt: str | None) -> "Action":
        """Read a stored action with its present attempt. Raises ValueError if either cannot be read."""
        present = Attempt.load(attempt) if attempt is not None else None
        stored = _object(record) | {"seq": seq, "spec_json": spec_json, "attempt": present}
        return checked(cls, stored, _FOR_DISPLAY)

    @classmethod
    def stand_in(cls, row: ActionRow, latest: Attempt | None) -> "Action":
        """Load as much as can be read of an action that `load` has refused."""
        try:
            return replace(cls.load(row.seq, row.spec, row.record, None), attempt=latest)
        except (ValueError, TypeError):
            return cls._from_columns(row, latest)

    @classmethod
    def _from_columns(cls, row: ActionRow, latest: Attempt | None) -> "Action":
        waits = row.state == "pending"
        last_number = latest.number if latest else 0
        return cls(
            row.id,
            row.spec,
            fingerprint="",
            submitted_at=latest.placed_at if latest else row.ended_at or 0.0,
            seq=row.seq,
            service=row.service,
            group_id=row.group_id,
            parent=row.parent,
            state=row.state,
            reason=_UNREADABLE,
            reason_code="unreadable_record",
            number=last_number + 1 if waits else max(last_number, 1),
            ended_at=row.ended_at,
            unreadable=_as_text(row.record),
            attempt=None if waits else latest,
        )


def _as_text(column: str | bytes) -> str:
    return column if isinstance(column, str) else repr(column)


def _object(text: str) -> dict[str, Any]:
    stored = json.loads(text)
    if not isinstance(stored, dict):
        raise ValueError("it is not a JSON object")
    return stored


@lru_cache(maxsize=512)
def _read_spec(spec_json: str) -> tuple[ActionSpec, str | None]:
    """Read a stored spec. One that cannot be used gives an empty spec, and the cause."""
    try:
        spec = ActionSpec.from_store(json.loads(spec_json))
        _check_plannable(spec)
    except Exception as error:  # Whatever is wrong with one spec must not reach the scheduler's loop.
        complaint = " ".join(str(error).split())[:_LONGEST_COMPLAINT]
        return ActionSpec(), f"its stored spec cannot be used ({complaint})"
    return spec, None


def _check_plannable(spec: ActionSpec) -> None:
    """Refuse the amounts that would let the planner overbook, since stored specs are read leniently."""
    need = need_of(spec, spec.gpu_memory_guess)
    if need.gpus < ALL_CARDS or need.milli_cpus < 0 or need.memory_mib < 0:
        raise ValueError("it asks for a negative amount")
    if need.gpu_mib is not None and (need.gpu_mib <= 0 or need.gpus == 0):
        raise ValueError("it asks for an empty slice")
