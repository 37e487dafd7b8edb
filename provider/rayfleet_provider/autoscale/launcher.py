"""Gets machines of a type, stopped ones first and then zone by zone, and remembers what was refused."""

import logging
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from rayfleet.protocol.exchange import Shortage
from rayfleet_provider import tags as tag
from rayfleet_provider.autoscale.budget import Budget, OverTheCap
from rayfleet_provider.autoscale.inventory import (
    LONGEST_LAG,
    Inventory,
    is_of_type,
    is_outdated,
    is_stopped_by_user,
)
from rayfleet_provider.cloud import CLUSTER_TAG, Cloud, Config, Instance, State, Tags
from rayfleet_provider.errors import CloudError, NoCapacity, QuotaExceeded, Throttled, Unreachable

logger = logging.getLogger(__name__)

_PAUSE_AFTER_NO_ANSWER = 15  # seconds


@dataclass(frozen=True)
class _Request:
    node_config: Config
    tags: Tags
    count: int
    zone: str
    key: str
    made_at: float


@dataclass(frozen=True)
class _Refusal:
    error: CloudError
    until: float


class Launcher:
    def __init__(
        self,
        cloud: Cloud,
        inventory: Inventory,
        budget: Budget,
        clock: Callable[[], float],
        *,
        memory: float,
        reuse: bool,
    ) -> None:
        self._cloud = cloud
        self._inventory = inventory
        self.budget = budget
        self._clock = clock
        self._memory = memory
        self._reuse = reuse
        self._lock = threading.Lock()  # guards the fields below; never locked during a call
        self._refused_types: dict[str, _Refusal] = {}
        self._refused_zones: dict[tuple[str, str], _Refusal] = {}
        self._unsettled: defaultdict[str, list[_Request]] = defaultdict(list)  # may have launched, by type
        self._resuming: set[str] = set()

    def shortages(self) -> dict[str, Shortage]:
        with self._lock:
            return {
                name: Shortage(str(refusal.error), refusal.until)
                for name, refusal in self._refused_types.items()
                if refusal.until > self._clock()
            }

    def refuse(self, type_name: str, error: CloudError, until: float | None = None) -> None:
        """Launch none of this type for a while."""
        pause = _PAUSE_AFTER_NO_ANSWER if isinstance(error, Throttled | Unreachable) else self._memory
        with self._lock:
            self._refused_types[type_name] = _Refusal(error, until or self._clock() + pause)

    def note_freed(self, type_name: str) -> None:
        """Forget a type's shortages, since one of its machines was given back and may leave room."""
        with self._lock:
            refusal = self._refused_types.get(type_name)
            if refusal and isinstance(refusal.error, NoCapacity | QuotaExceeded):
                del self._refused_types[type_name]
            for place in [place for place in self._refused_zones if place[0] == type_name]:
                del self._refused_zones[place]

    def launch(
        self, node_config: Config, tags: Tags, count: int, *, resume: Collection[str], spare: Collection[str]
    ) -> None:
        """Start `count` machines, or raise after as many as could be had.

        Stopped machines in `resume` come first; those in `spare` are left alone.
        """
        name = tags.get(tag.TYPE, "")
        if refusal := self._in_force(self._refused_types.get(name)):
            raise type(refusal.error)(str(refusal.error))
        tags = {**tags, CLUSTER_TAG: self._cloud.cluster_name}
        try:
            count -= self._settle(name)
            count -= self._resume(tags, count, resume, spare)
            refusals = self._launch_new(name, node_config, tags, count)
        except OverTheCap:
            raise  # the type does not rest, so it is rented as soon as there is money again
        except CloudError as error:
            self.refuse(name, error)
            raise
        if refusals:
            causes = "; ".join(dict.fromkeys(str(refusal.error) for refusal in refusals))
            shortage = type(refusals[-1].error)(causes)
            self.refuse(name, shortage, min(refusal.until for refusal in refusals))
            raise shortage

    def _in_force(self, refusal: _Refusal | None) -> _Refusal | None:
        return refusal if refusal and refusal.until > self._clock() else None

    def _settle(self, name: str) -> int:
        """Repeat launches whose reply was lost, which finds their machines rather than renting more."""
        found = 0
        while True:
            with self._lock:
                if not self._unsettled[name]:
                    return found
                request = self._unsettled[name].pop()
            known = any(each.tags.get(tag.LAUNCH_KEY) == request.key for each in self._inventory.all())
            if not known and self._clock() - request.made_at < LONGEST_LAG:
                try:
                    found += self._send(name, request)
                except (NoCapacity, QuotaExceeded):
                    continue
                except Throttled:
                    self._note_unsettled(name, request)
                    raise

    def _note_unsettled(self, name: str, request: _Request) -> None:
        with self._lock:
            self._unsettled[name].append(request)

    def _resume(self, tags: Tags, count: int, wanted: Collection[str], spare: Collection[str]) -> int:
        """Start up to `count` stopped machines, and return how many were started."""
        fits = partial(self._can_resume, tags=tags, wanted=wanted, spare=spare)
        candidates = sorted(filter(fits, self._inventory.all()), key=lambda each: each.id not in wanted)
        resumed = 0
        for instance in candidates:
            with self._lock:
                latest = self._inventory.get(instance.id)
                still_fits = latest is not None and fits(latest)
                if resumed >= count or instance.id in self._resuming or not still_fits:
                    continue
                self._resuming.add(instance.id)
            try:
                self._start(instance, tags)
                resumed += 1
            except (NoCapacity, QuotaExceeded) as error:
                if instance.id in wanted or tags.get(tag.KIND) == tag.HEAD:
                    raise  # its disk is wanted; a new machine would not do
                logger.warning("Could not start the stopped machine %s: %s", instance.id, error)
            finally:
                self._resuming.discard(instance.id)
        return resumed

    def _can_resume(
        self, instance: Instance, tags: Tags, wanted: Collection[str], spare: Collection[str]
    ) -> bool:
        if instance.state is not State.STOPPED or not instance.can_stop or not is_of_type(instance, tags):
            return False
        if instance.id in wanted:
            return True
        if instance.id in spare or is_stopped_by_user(instance) or is_outdated(instance, tags):
            return False
        # A stopped head has the store, so it is preferred to a new one whatever the setting.
        return self._reuse or tags.get(tag.KIND) == tag.HEAD

    def _start(self, instance: Instance, tags: Tags) -> None:
        with self.budget.spending(instance.id, tags.get(tag.TYPE, ""), 1):
            self._cloud.resume(instance.id)
            starting = replace(instance, state=State.PENDING, public_ip=None, launched_at=self._clock())
            self._inventory.note_started([starting])
        self._inventory.tag(instance.id, {**tags, tag.STOPPED_BY_USER: "no"})

    def _launch_new(self, name: str, node_config: Config, tags: Tags, count: int) -> list[_Refusal]:
        """Launch zone by zone. Returns every zone's refusal if the count was not reached."""
        if count <= 0:
            return []
        refusals = []
        for zone in self._cloud.zones(node_config):
            refusal = self._in_force(self._refused_zones.get((name, zone)))
            while refusal is None:
                try:
                    count -= self._send(name, self._new_request(node_config, tags, count, zone))
                except (NoCapacity, QuotaExceeded) as error:
                    refusal = self._refuse_zone(name, zone, error)
                if count <= 0:
                    return []
            refusals.append(refusal)
        return refusals

    def _new_request(self, node_config: Config, tags: Tags, count: int, zone: str) -> _Request:
        key = str(uuid.uuid4())
        return _Request(node_config, {**tags, tag.LAUNCH_KEY: key}, count, zone, key, self._clock())

    def _refuse_zone(self, name: str, zone: str, error: CloudError) -> _Refusal:
        refusal = _Refusal(error, self._clock() + self._memory)
        with self._lock:
            self._refused_zones[name, zone] = refusal
        return refusal

    def _send(self, name: str, request: _Request) -> int:
        """Launch as many of a request's machines as the cap allows, and return how many there are."""
        with self.budget.spending(request.key, name, request.count) as allowed:
            return self._call(name, replace(request, count=allowed))

    def _call(self, name: str, request: _Request) -> int:
        try:
            instances = self._cloud.launch(
                request.node_config, request.tags, request.count, zone=request.zone, key=request.key
            )
        except Unreachable:
            self._note_unsettled(name, request)
            raise
        if not instances:
            raise NoCapacity(f"{request.zone} gave no machine of type {name}")
        self._inventory.note_started(instances)
        return len(instances)
