"""What the agent stores about an attempt, so that a later agent can take it over.

The record is only ever appended to, by the agent and by the supervisor, so it is migrated in memory.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired

from pydantic import PlainValidator
from typing_extensions import TypedDict

from rayfleet.errors import FleetError
from rayfleet.protocol.views import Progress, SliceView, Usage
from rayfleet.specs.action import ActionSpec
from rayfleet.storage.shapes import checked
from rayfleet.storage.snapshots import Snapshot
from rayfleet.storage.versions import Format, Record
from rayfleet_actors.agent.launchers.launcher import Binding, Job
from rayfleet_actors.agent.supervisor.clocks import Stamp
from rayfleet_actors.agent.supervisor.folders import read_record
from rayfleet_actors.agent.supervisor.logs import log_size
from rayfleet_actors.protocol.data import Input
from rayfleet_actors.protocol.messages import AttemptKey, AttemptStatus, Launch, Outcome
from rayfleet_actors.protocol.plain import plain

_RECORD = Format("record of attempt")
_FIGURES = Format("file of figures")


class UnreadableRecord(FleetError):
    """An attempt has begun, but its record is damaged or of a newer format."""


class Ending(NamedTuple):
    """Why an attempt was told to end, and when."""

    outcome: Outcome
    reason: str | None
    ordered_at: float = 0
    grace: float = 0


@dataclass(frozen=True)
class Kept:
    """How an attempt has failed, and until when it is kept open."""

    until: float
    until_stamp: Stamp
    started_at: float | None
    outcome: Outcome
    reason: str | None
    code: int | None
    wanted_mib: int | None
    may_save_again: bool  # it left nothing half written, which a later save would take for whole


class _Exited(TypedDict):
    exit_code: int
    survivors: list[int]
    dropped: int
    at: float
    stamp: NotRequired[Stamp]
    stuck: NotRequired[list[int]]


class _Failure(TypedDict):
    step: str
    number: int | None
    text: str


class _NotSpawned(TypedDict):
    failure: _Failure


class _ProcessFacts(TypedDict):
    secrets: list[str]
    workdir: str


class _ContainerFacts(TypedDict):
    secrets: list[str]
    container: str
    image: str
    started_before: str
    boot: str


@dataclass(frozen=True)
class AttemptRecord:
    spec: Annotated[ActionSpec, PlainValidator(ActionSpec.from_store)]
    slices: list[SliceView]
    cpus: float
    whole_cards: bool
    workspace: str
    ports: list[Binding]
    facts: dict[str, Any]
    started_at: float | None = None
    ending: Ending | None = None
    exit: _NotSpawned | _Exited | None = None
    ended: AttemptStatus | None = None
    # The first release recorded none of these.
    replica: bool = False
    lease: bool = False
    inputs: list[Input] = field(default_factory=list)
    snapshot: Snapshot | None = None
    keepsake: str | None = field(default=None, repr=False)
    started_stamp: Stamp | None = None  # only where a deadline counts from the start
    ending_stamp: Stamp | None = None
    kept: Kept | None = None

    def launch(self, key: AttemptKey) -> Launch:
        """Give the order again, without what is only needed to start it."""
        return Launch(
            key,
            self.spec,
            self.slices,
            self.cpus,
            self.whole_cards,
            replica=self.replica,
            lease=self.lease,
            inputs=self.inputs,
            snapshot=self.snapshot,
            keepsake=self.keepsake,
        )


@dataclass(frozen=True)
class Figures:
    """They have a file of their own, which is replaced, as a week of changes would swell the record."""

    peak: Usage = field(default_factory=Usage)
    progress: Progress | None = None


def first_facts(job: Job) -> Record:
    """Return what a launcher writes to the record before it runs the attempt."""
    launch = job.launch
    facts = {
        "key": launch.key,
        "spec": launch.spec.dump(),
        "slices": launch.slices,
        "cpus": launch.cpus,
        "whole_cards": launch.whole_cards,
        "workspace": job.workspace.path,
        "ports": job.ports,
        "facts": job.facts,
        "replica": launch.replica,
        "lease": launch.lease,
        "inputs": plain(launch.inputs),
        "snapshot": plain(launch.snapshot),
        "keepsake": launch.keepsake,
    }
    return _RECORD.stamp(facts)


def key_of(name: str) -> AttemptKey | None:
    """Return the key in the name of an attempt's folder, which is known even if its record is not."""
    action, _, number = name.rpartition(".")
    return AttemptKey(action, int(number)) if action and number.isdecimal() else None


def has_begun(folder: str) -> bool:
    """Whether an attempt may have run. An agent that died as it began the record has left it empty."""
    with suppress(OSError):
        if os.path.getsize(f"{folder}/record"):
            return True
    return log_size(folder) > 0


def load_record(folder: str) -> AttemptRecord:
    """Read a record and check its whole shape, so that nothing in it can raise later."""
    try:
        stored = _RECORD.upgrade(read_record(folder), os.path.basename(folder))
        record = checked(AttemptRecord, stored)
        checked(_ProcessFacts if record.spec.image is None else _ContainerFacts, record.facts)
    except (FleetError, OSError, ValueError) as error:
        raise UnreadableRecord(str(error)) from None
    return record


def save_figures(folder: str, figures: Figures) -> None:
    with suppress(OSError):
        _FIGURES.write(Path(folder, "figures"), vars(figures))


def load_figures(folder: str) -> Figures:
    """Read an attempt's figures. They are only shown, so unreadable ones count as none."""
    path = Path(folder, "figures")
    with suppress(FleetError, OSError, ValueError):
        stored = json.loads(path.read_bytes())
        if isinstance(stored, list):  # as the first release wrote them
            stored = dict(zip(("peak", "progress"), stored, strict=True))
        return checked(Figures, _FIGURES.upgrade(stored, path))
    return Figures()
