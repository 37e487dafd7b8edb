"""Holds every launch to `max_hourly_cost`, whoever asked Ray's autoscaler for it."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from rayfleet.errors import FleetError
from rayfleet.protocol.catalog import CATALOG_KEY, NodeType, read_catalog
from rayfleet.protocol.spending import allowance
from rayfleet.specs.settings import FleetSettings
from rayfleet_provider import _ray, tags
from rayfleet_provider.autoscale.inventory import LONGEST_LAG, SWITCHED_OFF, Inventory
from rayfleet_provider.cloud import Config
from rayfleet_provider.errors import CloudError, Throttled, Unreachable

logger = logging.getLogger(__name__)

_CLUSTER_FILE = "~/ray_bootstrap_config.yaml"
_SHOWN_FOR = 30  # seconds after a refusal; Ray asks again in each pass for as long as it wants the node
_ANNOUNCED_EVERY = 30  # or it would be lost among Ray's lines, which say in each pass that a node is added


class OverTheCap(CloudError):
    """`max_hourly_cost` allows no more of this type now. The cloud was not asked."""

    kind = "cost_cap"


@dataclass(frozen=True)
class Terms:
    cap: float | None
    catalog: Mapping[str, NodeType]

    @classmethod
    def of(cls, provider: Config) -> "Terms":
        cluster = {"provider": {CATALOG_KEY: {}, **provider}}
        return cls(FleetSettings.of(cluster).max_hourly_cost, read_catalog(cluster))


class LatestTerms:
    """Reads the head's cluster file, since `up --no-restart` changes it under the running provider."""

    def __init__(self, provider: Config, cluster_name: str) -> None:
        self._terms = Terms.of(provider)
        self._cluster_name = cluster_name

    def __call__(self) -> Terms:
        try:
            cluster = yaml.safe_load(Path(_CLUSTER_FILE).expanduser().read_bytes())
            if cluster["cluster_name"] == self._cluster_name:
                self._terms = Terms.of(cluster["provider"])
        except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError, FleetError) as error:
            logger.info("The cap and the prices stay as they were last read: %s", error)
        return self._terms


@dataclass
class _Promise:
    """Money set aside for machines that a call may have started."""

    type: str
    count: int
    expires_at: float | None = None  # None while the call is under way
    is_repeated: bool = False
    arrived: set[str] = field(default_factory=set)

    @property
    def awaited(self) -> int:
        return max(self.count - len(self.arrived), 0)

    def stands(self, now: float) -> bool:
        return self.expires_at is None or (self.awaited > 0 and now < self.expires_at)


@dataclass
class _Refusal:
    cause: str
    at: float
    announced_at: float


class Budget:
    """Counts the machines that are billed and those that may be about to be. Any thread may use it."""

    def __init__(self, terms: Callable[[], Terms], inventory: Inventory, clock: Callable[[], float]) -> None:
        self._terms = terms
        self._inventory = inventory
        self._clock = clock
        self._lock = threading.Lock()  # guards the fields below; never locked during a call
        self._promises: dict[str, _Promise] = {}  # by launch key, or by the id of a machine to resume
        self._refusals: dict[str, _Refusal] = {}  # by type

    @contextmanager
    def spending(self, key: str, type_name: str, wanted: int) -> Iterator[int]:
        """Set money aside while up to `wanted` machines are started, and give how many may be.

        The caller notes them in the inventory before it leaves. If its call gets no clear answer, the money
        stays aside until they are listed, or would have been. Raises OverTheCap if not even one is allowed.
        """
        promise = self._promise(key, type_name, wanted)
        is_settled = True
        try:
            yield promise.count
        except Unreachable:
            is_settled = False
            raise
        except Throttled:
            is_settled = not promise.is_repeated  # the first call is as unclear as it was
            raise
        finally:
            with self._lock:
                if is_settled:
                    del self._promises[key]
                else:
                    promise.expires_at = self._clock() + LONGEST_LAG

    def _promise(self, key: str, type_name: str, wanted: int) -> _Promise:
        terms = self._terms()
        with self._lock:
            billed = self._billed()
            if repeated := self._promises.get(key):  # the same call again, which starts nothing more
                repeated.expires_at = None
                repeated.is_repeated = True
                return repeated
            allowed = allowance(terms.catalog, terms.cap, billed, type_name, wanted)
            if allowed.refusal and not allowed.count:
                self._note_refusal(type_name, allowed.refusal)
                raise OverTheCap(allowed.refusal)
            self._refusals.pop(type_name, None)
            self._promises[key] = _Promise(type_name, allowed.count)
            return self._promises[key]

    def _billed(self) -> Counter[str]:
        billed: Counter[str] = Counter()
        for machine in self._inventory.all():
            if machine.tags.get(tags.KIND) != tags.WORKER or machine.state in SWITCHED_OFF:
                continue
            billed[machine.tags.get(tags.TYPE, "")] += 1
            for key in (machine.id, machine.tags.get(tags.LAUNCH_KEY, "")):
                if key in self._promises:
                    self._promises[key].arrived.add(machine.id)
        now = self._clock()
        self._promises = {key: each for key, each in self._promises.items() if each.stands(now)}
        for promise in self._promises.values():
            billed[promise.type] += promise.awaited
        return billed

    def note_listing(self) -> None:
        """Note which promised machines have arrived, so that their money is free once they have gone."""
        with self._lock:
            self._billed()

    def _note_refusal(self, type_name: str, cause: str) -> None:
        now = self._clock()
        last = self._refusals.get(type_name)
        if last and now - last.announced_at < _ANNOUNCED_EVERY:
            self._refusals[type_name] = _Refusal(cause, now, last.announced_at)
            return
        self._refusals[type_name] = _Refusal(cause, now, now)
        logger.warning("%s", cause)
        _ray.tell_jobs(f"rayfleet rented no node. {cause}")

    def refusals(self) -> dict[str, str]:
        """Say, by type, why the cap keeps out a node that Ray still wants."""
        now = self._clock()
        with self._lock:
            return {name: each.cause for name, each in self._refusals.items() if now - each.at < _SHOWN_FOR}
