"""The values that describe a cloud's machines. `cloud.py` offers them beside the interface."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rayfleet.protocol.catalog import CardOffer, NoticeSource

Config = dict[str, Any]  # a cluster file, or a part of one
Tags = Mapping[str, str]


class State(enum.Enum):
    PENDING = "pending"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"  # keeps its disk, and can be resumed
    DEAD = "dead"  # exists but can never run again, like a preempted TPU; the provider terminates it
    ENDING = "ending"  # the cloud has accepted its termination


@dataclass(frozen=True)
class Instance:
    """One machine, or one TPU pod slice. Its id is never used again."""

    id: str
    state: State
    tags: Tags
    private_ip: str | None = None
    public_ip: str | None = None
    zone: str | None = None
    launched_at: float | None = None  # its latest start, in seconds since the epoch
    can_stop: bool = True  # false for spot machines and TPUs, which are terminated instead
    hosts: tuple[tuple[str | None, str | None], ...] = ()  # of a pod slice: each host's private and public IP


@dataclass(frozen=True)
class Offering:
    """What a `node_config` gives. Whatever the cloud cannot tell is None."""

    cpus: float | None = None
    memory_mib: int | None = None
    cards: tuple[CardOffer, ...] = ()
    price: float | None = None  # dollars an hour
    spot: bool = False
    simulated: bool = False
    claimable: bool = True
    notice: NoticeSource | None = None
    resources: Mapping[str, int] = field(default_factory=dict)  # for Ray, besides CPU, GPU and memory
