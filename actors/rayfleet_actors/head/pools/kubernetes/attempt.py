"""One attempt's life as a Job: make it, follow its pod to the end, and remove it once that is stored."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rayfleet.errors import FleetError, StoreError
from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.pools.kubernetes import causes
from rayfleet_actors.head.pools.kubernetes.api import EVENT, JOB, POD, SECRET, Api, Object, Refused
from rayfleet_actors.head.pools.kubernetes.causes import Ending
from rayfleet_actors.head.pools.kubernetes.jobs import Record, job_manifests, job_name, record_of
from rayfleet_actors.head.pools.kubernetes.logs import Cursor, Follower, Place
from rayfleet_actors.head.pools.kubernetes.ownership import JOB_LABEL, Owner, owned
from rayfleet_actors.head.pools.kubernetes.pods import pull_secret_name
from rayfleet_actors.head.store.database import Shelf
from rayfleet_actors.protocol.messages import AttemptKey, AttemptStatus, Launch
from rayfleet_actors.waiting import happened

T = TypeVar("T")

_FORMAT = 1
_FIRST_PAUSE = 1
_LONGEST_PAUSE = 30
_KILLED = (128 + signal.SIGTERM, 128 + signal.SIGKILL)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surroundings:
    api: Api
    owner: Owner
    settings: KubernetesSettings
    lost_node_timeout: float
    shelf: Shelf  # by Job: where its log stands, and whether it ran out of time
    problem: Callable[[], str | None]
    log_size: Callable[[AttemptKey], int]
    wake: Callable[["JobAttempt"], None]


class JobAttempt:
    def __init__(self, around: Surroundings, key: AttemptKey, launch: Launch | None = None) -> None:
        self._around, self._api, self._launch = around, around.api, launch
        self.key, self.name = key, job_name(around.owner, key)
        self.status = AttemptStatus(key, "starting")
        self.forgotten = asyncio.Event()
        self.job: Object | None = None
        self.pod: Object | None = None
        self._pod_is_watched = self._pod_is_gone = False
        self._taken: str | None = None  # why Kubernetes began to end its pod
        self._record = Record(key, None, [])
        self._may_exist, self._deleted = launch is None, False
        self._changed = asyncio.Event()
        self._following: asyncio.Task[None] | None = None
        self._event: str | None = None
        self._born = self._events_read_at = time.monotonic()
        saved = (launch is None and around.shelf.get(self.name)) or {}
        self._verdict = Ending(*saved["verdict"]) if saved.get("verdict") else None
        place = Place(saved["offset"], Cursor(*saved["cursor"])) if saved else Place()
        self.log = Follower(self._api, key, place, around.log_size(key), lambda: around.wake(self))

    def see_job(self, job: Object, gone: bool) -> None:
        self.job = None if gone else job
        self._record = record_of(job, self._around.owner) or self._record
        self._changed.set()

    def see_pod(self, pod: Object, gone: bool) -> None:
        if self._keep(pod):
            self._pod_is_watched, self._pod_is_gone = True, self._pod_is_gone or gone
            self._changed.set()

    def _keep(self, pod: Object) -> bool:
        """An attempt has one pod, and what follows that pod's end tells nothing about it."""
        if self.pod and self.pod["metadata"]["uid"] != pod["metadata"]["uid"]:
            return False
        if not (self.pod and causes.ending(self.pod)):
            self.pod = pod
            if not causes.ending(pod):
                self._taken = self._taken or causes.disruption(pod)
        return True

    def nudge(self) -> None:
        self._changed.set()

    def stop(self) -> None:
        self._verdict = self._verdict or Ending("stopped")
        self._changed.set()

    def report(self) -> AttemptStatus:
        status = replace(self.status, notices=[*self._record.notices, *filter(None, [self.log.notice])])
        if status.phase == "ended" and not self.log.all_sent:
            return replace(status, phase="running", reason=None)
        return status

    def save(self) -> None:
        place = self.log.stored
        record = {"format": _FORMAT, "offset": place.offset, "cursor": place.cursor, "verdict": self._verdict}
        self._around.shelf.put(self.name, record)

    async def run(self) -> None:
        try:
            ending = await self._persist(self._create) or await self._persist(self._follow)
            if self._following:
                await self.log.finish(self._following, lambda: self._around.problem() is None)
            self._say(phase="ended", ended_at=time.time(), **ending._asdict())
            await self.forgotten.wait()
            await self._persist(self._remove)
        finally:
            if self._following:
                self._following.cancel()

    async def _persist(self, step: Callable[[], Awaitable[T]]) -> T:
        pause = _FIRST_PAUSE
        while True:
            try:
                return await step()
            except Exception as error:
                if not isinstance(error, FleetError):
                    logger.exception("Job %s will be looked at again", self.name)
                if self.status.phase != "ended":
                    self._say(reason=str(error))
            await self._wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _wait(self, seconds: float | None) -> None:
        await happened(self._changed, seconds)
        self._changed.clear()

    def _say(self, **news: Any) -> None:
        status = replace(self.status, **news)
        if status != self.status:
            self.status = status
            self._around.wake(self)

    async def _create(self) -> Ending | None:
        while self._launch and not self._verdict and (problem := self._around.problem()):
            self._say(reason=problem)
            await self._wait(None)
        if self._launch and not self._verdict:
            job, secrets = job_manifests(self._launch, self._around.owner, self._around.settings)
            self._may_exist = True
            try:
                for secret in secrets:  # first, or the pod would fail to start and then back off
                    await self._api.apply(SECRET, secret)
                made = await self._api.create(JOB, job)
                for secret in secrets:
                    await self._api.apply(SECRET, owned(secret, JOB, made))
            except Refused as refusal:
                if refusal.status == 409 or "exceeded quota" in str(refusal):
                    raise
                return Ending("launch_failed", str(refusal))
            self._record = record_of(made, self._around.owner) or self._record
        self._launch = None
        return None if self._may_exist else self._verdict

    async def _follow(self) -> Ending:
        while True:
            self._describe()
            if ending := await self._ending():
                self._describe()
                if self._verdict and (self._deleted or ending.outcome == "lost"):
                    return self._verdict._replace(exit_code=ending.exit_code)
                return ending
            await self._enforce()
            if self.status.phase == "starting":
                self._say(reason=await self._why_waiting())
            await self._wait(self._patience())

    def _describe(self) -> None:
        if self.pod and (started := causes.started_at(self.pod)):
            name = self.pod["metadata"]["name"]
            self._following = self._following or asyncio.create_task(self.log.follow(name))
            ports = causes.ports(self.pod)
            self._say(phase="running", reason=None, started_at=started, container=name, ports=ports)

    async def _ending(self) -> Ending | None:
        job = self.job
        if not self._pod_is_watched and (job is None or _is_over(job)):
            # The two watches run apart and may lag, so ask before believing that something is missing.
            job = await self._api.get(JOB, self.name)
            if job is None or _is_over(job):
                found = await self._api.find(POD, f"{JOB_LABEL}={self.name}")
                if not self._pod_is_watched:
                    self._pod_is_gone = not found
                for pod in found:
                    self._keep(pod)
        if self.pod and (ending := causes.ending(self.pod)):
            return await self._explained(self.pod, ending)
        if self._pod_is_gone:
            if job and causes.condition(job, "Complete"):
                return Ending("exited", None, 0)
            return Ending("lost", self._taken or f"its {'pod' if job else 'Job'} was deleted")
        deleted = self.pod and self.pod["metadata"].get("deletionTimestamp")
        if deleted and time.time() > causes.seconds(deleted) + self._around.lost_node_timeout:
            return Ending("lost", "its pod was deleted, and its node does not answer")
        return None

    async def _explained(self, pod: Object, ending: Ending) -> Ending:
        if self._taken:  # surer than comparing the node's clock with the API server's
            return Ending("lost", self._taken, ending.exit_code)
        if ending.outcome == "exited" and "livenessProbe" in causes.container_spec(pod):
            events = {event.get("reason"): event for event in await self._events(pod)}
            if {"Unhealthy", "Killing"} <= events.keys():  # its status tells only of a signal
                reason = f"it failed its health check ({causes.words(events['Unhealthy'])})"
                return Ending("unhealthy", reason, ending.exit_code)
            if ending.exit_code in _KILLED:  # events may come late, or have expired
                return ending._replace(reason="it was killed, most likely for failing its health check")
        return ending

    async def _enforce(self) -> None:
        if self._verdict is None and (self._time_left() or 1) <= 0:
            limit = format_seconds(self._record.timeout or 0)
            self._verdict = Ending("timeout", f"it ran past its timeout of {limit}")
            with suppress(StoreError):
                self.save()
        if self._verdict and not self._deleted:
            await self._api.delete(JOB, self.name, "Foreground")  # so the Job lasts as long as its pod
            if self.pod and not self.pod["metadata"].get("ownerReferences"):  # someone has orphaned it
                await self._api.delete(POD, self.pod["metadata"]["name"])
            self._deleted = True
            self._changed.set()

    def _time_left(self) -> float | None:
        if self._record.timeout is None or self.status.started_at is None:
            return None
        return self.status.started_at + 1 + self._record.timeout - time.time()  # Kubernetes rounds down

    def _patience(self) -> float | None:
        if self.status.phase == "starting" or self._verdict or self._taken:
            return self._event_interval()
        return self._time_left()

    def _event_interval(self) -> float:
        return min(_FIRST_PAUSE + (time.monotonic() - self._born) / 4, _LONGEST_PAUSE)

    async def _why_waiting(self) -> str:
        if self.pod and (cause := causes.why_waiting(self.pod)):
            return cause
        if self.job and self.job["spec"].get("suspend"):
            return "its Job is suspended, until its queue admits it"
        subject = self.pod or self.job
        if subject and time.monotonic() - self._events_read_at > self._event_interval() / 2:
            self._events_read_at = time.monotonic()
            self._event = causes.latest_event(await self._events(subject))
        if self.pod and self.pod["spec"].get("nodeName"):
            return self._event or f"its pod is starting on {self.pod['spec']['nodeName']}"
        return self._event or ("its pod waits for a node" if self.pod else "its Job has no pod yet")

    async def _events(self, subject: Object) -> list[Object]:
        with suppress(Refused):
            selector = f"involvedObject.uid={subject['metadata']['uid']}"
            return (await self._api.snapshot(EVENT, fieldSelector=selector))[0]
        return []

    async def _remove(self) -> None:
        if self._may_exist:
            await self._api.delete(JOB, self.name)
            for name in (self.name, pull_secret_name(self.name)):  # a crash may have left them unowned
                with suppress(Refused):
                    await self._api.delete(SECRET, name)
        if self._around.shelf.get(self.name):
            self._around.shelf.delete(self.name)
        while self.job:  # or news of it that is still on its way would look like a stray
            await self._wait(None)


def _is_over(job: Object) -> bool:
    return bool(causes.condition(job, "Complete") or causes.condition(job, "Failed"))
