"""Brings one service's replicas in line with its record. Each pass observes, decides, stores, then acts."""

import contextlib
import secrets
from typing import Any

from rayfleet.errors import FleetError, NotFound, StoreError
from rayfleet.planning.replicas import back_off
from rayfleet.protocol.views import ENDED_STATES, ActionView
from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.head.services.records import Record, Slot, Version
from rayfleet_actors.head.services.scaling import Scaler
from rayfleet_actors.protocol.gateway import Endpoint, EndpointStatus, Route, Traffic

SHELF = "services"
_ENDED_REMEMBERED = 10
_CRASHES_FORGOTTEN_AFTER = 600
_UNWATCHED = EndpointStatus(ready=False, in_flight=0)


class Deployment:
    def __init__(self, scheduler: Scheduler, record: Record, now: float) -> None:
        self.record = record
        self.actions: dict[str, ActionView] = {}  # of its slots, as last seen
        self.traffic: Traffic | None = None  # None while the gateway does not answer
        self._scheduler = scheduler
        self._stored: dict[str, Any] | None = None
        self._watched_since = now  # no deadline counts the time when nobody could see the replicas
        self._rolled_out_at = 0.0
        self._scaler = Scaler(record.current.spec, record.desired, now)
        self._unready_since: dict[str, float] = {}
        self._stopping: set[str] = set()

    def change(self, record: Record, now: float) -> None:
        """Take a changed copy of the record, once it is stored."""
        self._store(record)
        if (record.current.spec, record.desired) != (self.record.current.spec, self.record.desired):
            self._scaler = Scaler(record.current.spec, record.desired, now)
        self.record = record
        with contextlib.suppress(StoreError):  # it is accepted, and the next pass goes on from here
            self.observe(now)
            self._adjust(now)

    def route(self) -> Route:
        record, spec = self.record, self.record.current.spec
        proven = record.current.number
        endpoints = [
            Endpoint(
                _endpoint_id(action), action["ports"][0]["address"], slot.readiness, slot.version <= proven
            )
            for id, slot in record.slots.items()
            if slot.retired_at is None
            and (action := self.actions.get(id))
            and action["state"] == "running"
            and action["ports"]
        ]
        return Route(
            endpoints,
            record.token_digest,
            self.guarded,
            spec.autoscaling.concurrency,
            spec.queue_size,
            spec.queue_timeout or spec.autoscaling.progress_deadline,
            record.current.failure,
        )

    @property
    def guarded(self) -> bool:
        """A new version closes the service at once, but opens it only once it serves."""
        return any(
            version and version.spec.auth == "token" for version in (self.record.serving, self.record.trial)
        )

    @property
    def awaits_a_launch(self) -> bool:
        return any(action["state"] != "running" for action in self.actions.values())

    def status(self, id: str) -> EndpointStatus:
        action = self.actions.get(id)
        if self.traffic is None or action is None:
            return _UNWATCHED
        return self.traffic.endpoints.get(_endpoint_id(action), _UNWATCHED)

    def active(self, version: Version | None = None) -> list[str]:
        """The replicas that have not been retired, of one version or of all."""
        return [
            id
            for id, slot in self.record.slots.items()
            if slot.retired_at is None and (version is None or slot.version == version.number)
        ]

    def ready(self, version: Version | None = None) -> list[str]:
        return [id for id in self.active(version) if self.status(id).ready]

    def older(self) -> list[str]:
        """Replicas of earlier versions that still take requests."""
        serving = self.record.serving
        return [id for id in self.active() if serving and self.record.slots[id].version < serving.number]

    def obstacle(self, version: Version) -> str | None:
        """Why the version has fewer ready replicas than it should."""
        causes = [self.problem(id) for id in self.active(version) if not self.status(id).ready][-1:]
        return "; ".join(filter(None, [*causes, version.crash])) or None

    def problem(self, id: str) -> str | None:
        action = self.actions.get(id)
        return self.status(id).problem or (action["reason"] if action else None)

    def observe(self, now: float) -> None:
        for id in list(self.record.slots):
            try:
                action = self.actions[id] = self._scheduler.action(id)
            except NotFound:
                self.actions.pop(id, None)
                continue
            if action["state"] in ENDED_STATES:
                self._note_crash(id, f"replica {id} ended: {action['reason']}", now)
                self.record.ended = [*self.record.ended, id][-_ENDED_REMEMBERED:]
                self._forget(id)

    def reconcile(self, traffic: Traffic | None, now: float) -> None:
        self.observe(now)
        record, self.traffic = self.record, traffic
        drained = self._drained(now)
        if traffic is None:
            self._watched_since = now
        elif not record.deleted:
            self._judge_trial(now)
            self._autoscale(traffic, now)
            self._replace_the_stuck(now)
            self._expire(traffic, now)
        self._adjust(now)
        for id in drained:
            self._scheduler.stop(id, reason="its service no longer needs it", code="replica_retired")
            self._stopping.add(id)

    def _adjust(self, now: float) -> None:
        self._fit(now)
        self._store(self.record)
        self._submit(now)

    def announce(self, change: str, version: Version, reason: str | None = None) -> None:
        data = {"state": change, "version": version.number, "reason": reason, "user": version.user}
        self._scheduler.announce("service.state", self.record.name, data)

    def _drained(self, now: float) -> list[str]:
        patience = self.record.current.spec.drain_timeout
        return [
            id
            for id, slot in self.record.slots.items()
            if slot.retired_at is not None
            and id in self.actions
            and id not in self._stopping
            and (
                self.actions[id]["state"] != "running"
                or (self.traffic is not None and _endpoint_id(self.actions[id]) not in self.traffic.endpoints)
                or now - slot.retired_at >= patience
            )
        ]

    def _judge_trial(self, now: float) -> None:
        record = self.record
        if (trial := record.candidate) is None:
            return
        settings = trial.spec.autoscaling
        if self.ready(trial) or self._trial_size(trial) == 0:
            self.announce("serving", trial)
            record.handover = len(self.ready()) - len(self.ready(trial))
            record.serving, record.trial, record.settling = trial, None, True
            record.desired = min(max(record.desired, settings.initial_scale, settings.fewest), settings.most)
            self._scaler = Scaler(trial.spec, record.desired, now)
        elif self._is_overdue(trial, now):
            cause = self.obstacle(trial) or "no replica started"
            trial.failure = (
                f"version {trial.number} was not ready within its progress_deadline of "
                f"{format_seconds(settings.progress_deadline)}: {cause}"
            )
            self.announce("failed", trial, trial.failure)

    def _trial_size(self, trial: Version) -> int:
        """Beside a serving version, one replica is proof enough, and needs the least spare room."""
        settings = trial.spec.autoscaling
        return 1 if self.record.serving else max(settings.initial_scale, settings.fewest)

    def _is_overdue(self, version: Version, now: float) -> bool:
        return (
            now - max(version.deployed_at, self._watched_since) >= version.spec.autoscaling.progress_deadline
        )

    def _autoscale(self, traffic: Traffic, now: float) -> None:
        record = self.record
        if (serving := record.serving) is None:
            return
        settings = serving.spec.autoscaling
        ready = [*self.ready(serving), *(id for id in self.older() if self.status(id).ready)]
        desired = self._scaler.step(traffic, [self.actions[id] for id in ready], now)
        initial = min(max(settings.initial_scale, settings.fewest), settings.most)
        if record.settling:
            desired = max(desired, initial)
            if len(self.ready(serving)) >= initial or self._is_overdue(serving, now):
                record.settling, self._scaler = False, Scaler(serving.spec, desired, now)
        if desired != record.desired:
            self._scheduler.announce("service.scale", record.name, {"from": record.desired, "to": desired})
            record.desired = desired

    def _replace_the_stuck(self, now: float) -> None:
        deadline = self.record.current.spec.autoscaling.progress_deadline
        for id in self.active(self.record.serving) if self.record.serving else ():
            if self.status(id).ready or id not in self.actions or self.actions[id]["state"] != "running":
                self._unready_since.pop(id, None)
            elif now - max(self._unready_since.setdefault(id, now), self._watched_since) >= deadline:
                cause = f"replica {id} was not ready for {format_seconds(deadline)}: {self.problem(id)}"
                self._note_crash(id, cause, now)
                self.record.slots[id].retired_at = now

    def _expire(self, traffic: Traffic, now: float) -> None:
        record = self.record
        latest = record.trial or record.current
        if record.candidate or record.settling:
            self._rolled_out_at = now
        ttl = record.current.spec.autoscaling.inactivity_ttl
        if ttl and now - max(traffic.idle_since, latest.deployed_at, self._rolled_out_at) >= ttl:
            self.announce("deleted", latest, f"no request for {format_seconds(ttl)} (its inactivity_ttl)")
            record.deleted = True

    def _fit(self, now: float) -> None:
        """Give each version its number of replicas, and retire all others."""
        record, kept = self.record, []
        if record.candidate and not record.deleted:
            kept += self._resize(record.candidate, self._trial_size(record.candidate), now)
        if record.serving and not record.deleted:
            kept += self._resize(record.serving, record.desired, now)
            # An older replica goes for each new one that is ready, which makes room for the next.
            short = min(record.desired, record.handover) - len(self.ready(record.serving))
            kept += self._best(self.older(), max(short, 0))
        for id in set(self.active()).difference(kept):
            record.slots[id].retired_at = now

    def _resize(self, version: Version, size: int, now: float) -> list[str]:
        if now >= version.crashed_at + back_off(version.crashes):
            for _ in range(size - len(self.active(version))):
                id = f"{self.record.name}-v{version.number}-{secrets.token_hex(4)}"
                self.record.slots[id] = Slot(version.number, version.spec.readiness)
        if version.crash and len(self.ready(version)) >= size:
            version.crash = None
        return self._best(self.active(version), size)

    def _best(self, ids: list[str], count: int) -> list[str]:
        """The ready before the rest, and the oldest first, so that the nodes rented last are emptied."""
        placed = {id for id in ids if id in self.actions and self.actions[id]["state"] != "pending"}
        return sorted(ids, key=lambda id: (not self.status(id).ready, id not in placed))[:count]

    def _submit(self, now: float) -> None:
        for id in [id for id in self.record.slots if id not in self.actions]:
            version = self._version_of(id)
            if version is None or self.record.slots[id].retired_at is not None:
                self._forget(id)
                continue
            try:
                action = {**version.spec.action(), "id": id}
                self._scheduler.submit(
                    [action], user=version.user, submitter=version.submitter, service=self.record.name
                )
                self.actions[id] = self._scheduler.action(id)
            except StoreError:
                raise
            except FleetError as error:  # the cluster has changed since it was deployed
                self._note_crash(id, f"no replica can be submitted: {error}", now)
                self._forget(id)

    def _note_crash(self, id: str, cause: str, now: float) -> None:
        if (version := self._version_of(id)) and self.record.slots[id].retired_at is None:
            if now - version.crashed_at > _CRASHES_FORGOTTEN_AFTER:
                version.crashes = 0
            version.crashes += 1
            version.crashed_at, version.crash = now, cause

    def _version_of(self, id: str) -> Version | None:
        versions = (self.record.serving, self.record.trial)
        return next((v for v in versions if v and v.number == self.record.slots[id].version), None)

    def _forget(self, id: str) -> None:
        del self.record.slots[id]
        self.actions.pop(id, None)
        self._unready_since.pop(id, None)
        self._stopping.discard(id)

    def _store(self, record: Record) -> None:
        if (data := record.dump()) != self._stored:
            self._scheduler.store.shelf(SHELF).put(record.name, data)
            self._stored = data


def _endpoint_id(action: ActionView) -> str:
    return f"{action['id']}/{action['attempt']}"
