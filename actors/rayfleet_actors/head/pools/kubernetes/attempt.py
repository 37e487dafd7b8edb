"""One attempt's life as a Job: make it, follow its pod to the end, and remove it once that is stored."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tenacity import AsyncRetrying, RetryCallState, wait_exponential

from rayfleet.errors import FleetError, StoreError
from rayfleet.specs.action_types import GpuLimit
from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.pools.kubernetes import causes
from rayfleet_actors.head.pools.kubernetes.api import JOB, POD, SECRET, Api, Object, OverQuota, Refused
from rayfleet_actors.head.pools.kubernetes.bookmarks import AT_THE_START, Bookmark, Bookmarks
from rayfleet_actors.head.pools.kubernetes.causes import Ending
from rayfleet_actors.head.pools.kubernetes.jobs import Record, job_manifests, job_name, record_of
from rayfleet_actors.head.pools.kubernetes.logs import Follower, Place
from rayfleet_actors.head.pools.kubernetes.ownership import Owner, owned
from rayfleet_actors.head.pools.kubernetes.pods import pull_secret_name
from rayfleet_actors.head.pools.kubernetes.watched import Watched
from rayfleet_actors.head.stored import Unreadable
from rayfleet_actors.protocol.messages import AttemptKey, AttemptStatus, Launch
from rayfleet_actors.waiting import happened

T = TypeVar("T")

_FIRST_PAUSE = 1
_LONGEST_PAUSE = 30

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surroundings:
    """What all of a pool's attempts share."""

    api: Api
    owner: Owner
    settings: KubernetesSettings
    gpu_limit: GpuLimit  # the fleet's
    lost_node_timeout: float
    bookmarks: Bookmarks
    problem: Callable[[], str | None]  # why Kubernetes cannot be used now
    log_size: Callable[[AttemptKey], int]
    secrets: Callable[[AttemptKey], list[str]]  # the present values of those that its action names
    wake: Callable[["JobAttempt"], None]  # called when an attempt has news


class JobAttempt:
    """Without a `launch`, it takes up an attempt whose Job may already exist."""

    def __init__(self, around: Surroundings, key: AttemptKey, launch: Launch | None = None) -> None:
        self.key = key
        self.name = job_name(around.owner, key)
        self.status = AttemptStatus(key, "starting")
        self.forgotten = asyncio.Event()
        self._around = around
        self._api = around.api
        self._launch = launch
        self._watched = Watched(around.api, self.name, around.lost_node_timeout)
        self._record = Record(key, None, [])
        self._may_exist = launch is None
        self._deleted = False
        self._node: str | None = None
        self._changed = asyncio.Event()
        self._following: asyncio.Task[None] | None = None
        bookmark = AT_THE_START if launch else around.bookmarks.get(self.name)
        self._verdict = bookmark.verdict
        place = Place(bookmark.offset, bookmark.cursor)
        secrets = list(launch.secrets.values()) if launch else around.secrets(key)
        self.log = Follower(self._api, key, place, around.log_size(key), lambda: around.wake(self), secrets)

    @property
    def running_pod(self) -> str | None:
        pod = self._watched.pod
        return pod["metadata"]["name"] if pod and self.status.phase == "running" else None

    def see_job(self, job: Object, gone: bool) -> None:
        self._watched.job = None if gone else job
        self._read_record(job)
        self._changed.set()

    def see_pod(self, pod: Object, gone: bool) -> None:
        self._watched.see_pod(pod, gone)
        self._changed.set()

    def nudge(self) -> None:
        self._changed.set()

    def stop(self) -> None:
        self._verdict = self._verdict or Ending("stopped")
        self._changed.set()

    def report(self) -> AttemptStatus:
        """Give the status for the scheduler, which must not hear of the end before it has the whole log."""
        notices = list(self._record.notices)
        if self.log.notice:
            notices.append(self.log.notice)
        status = replace(self.status, notices=notices)
        if status.phase == "ended" and not self.log.all_sent:
            return replace(status, phase="running", reason=None)
        return status

    def save(self) -> None:
        offset, cursor = self.log.stored
        self._around.bookmarks.put(self.name, Bookmark(offset, cursor, self._verdict))

    async def run(self) -> None:
        try:
            ending = await self._persist(self._create)
            if ending is None:
                ending = await self._persist(self._follow)
            if self._following:
                await self.log.finish(self._following, lambda: self._around.problem() is None)
            self._say(phase="ended", ended_at=time.time(), **ending._asdict())
            await self.forgotten.wait()
            await self._persist(self._remove)
        finally:
            if self._following:
                self._following.cancel()

    def _read_record(self, job: Object) -> None:
        try:
            self._record = record_of(job, self._around.owner) or self._record
        except Unreadable as error:
            # Its name shows whose it is, and ending it would throw its work away.
            if self._record.timeout is None:
                self._record = Record(self.key, None, [f"{error} It runs on, without a timeout."])

    async def _persist(self, step: Callable[[], Awaitable[T]]) -> T:
        """Repeat a step until it succeeds. News from Kubernetes cuts a pause short."""
        pauses = wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE)
        return await AsyncRetrying(wait=pauses, sleep=self._wait, before_sleep=self._note_failed_try)(step)

    def _note_failed_try(self, state: RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        if not isinstance(error, FleetError):
            logger.error("Job %s will be looked at again", self.name, exc_info=error)
        if self.status.phase != "ended":
            self._say(reason=str(error))

    async def _wait(self, seconds: float | None) -> None:
        await happened(self._changed, seconds)
        self._changed.clear()

    def _say(self, **news: Any) -> None:
        status = replace(self.status, **news)
        if status != self.status:
            self.status = status
            self._around.wake(self)

    def _log(self, news: str) -> None:
        logger.info("Attempt %s of %s %s", self.key.number, self.key.action, news)

    async def _create(self) -> Ending | None:
        """Make the Job, unless that was done before. Give an ending if there is no Job to follow."""
        if self._launch:
            await self._until_usable_or_stopped()
        if self._launch and not self._verdict:
            try:
                await self._send(self._launch)
            except Refused as refusal:
                if isinstance(refusal, OverQuota) or refusal.status == 409:
                    raise  # these pass
                return Ending("launch_failed", str(refusal))
        self._launch = None
        return None if self._may_exist else self._verdict

    async def _until_usable_or_stopped(self) -> None:
        while self._around.problem() and not self._verdict:
            self._say(reason=self._around.problem())
            await self._wait(None)

    async def _send(self, launch: Launch) -> None:
        around = self._around
        job, secrets = job_manifests(launch, around.owner, around.settings, around.gpu_limit)
        self._may_exist = True
        for secret in secrets:  # first, or the pod would fail to start and then back off
            await self._api.apply(SECRET, secret)
        made = await self._api.create(JOB, job)
        for secret in secrets:
            await self._api.apply(SECRET, owned(secret, JOB, made))
        self._read_record(made)
        self._log(f"is the Job {made['metadata']['namespace']}/{self.name}: it asks for pool: kubernetes")

    async def _follow(self) -> Ending:
        while True:
            self._note_progress()
            if ending := await self._watched.ending():
                self._note_progress()
                ended_by_us = self._deleted or ending.outcome == "lost"
                if self._verdict and ended_by_us:
                    return self._verdict._replace(exit_code=ending.exit_code)
                return ending
            self._check_timeout()
            if self._verdict and not self._deleted:
                await self._delete_job()
            if self.status.phase == "starting":
                self._say(reason=await self._watched.why_waiting())
            await self._wait(self._patience())

    def _note_progress(self) -> None:
        """Log where the pod was placed, and once it has started, say so and follow its log."""
        pod = self._watched.pod
        if pod is None:
            return
        name = pod["metadata"]["name"]
        node = pod["spec"].get("nodeName")
        if node and node != self._node:
            self._node = node
            self._log(f"is the pod {name} on {node}: {pod['spec'].get('schedulerName')} chose that node")
        if started := causes.started_at(pod):
            self._following = self._following or asyncio.create_task(self.log.follow(name))
            ports = causes.ports(pod)
            self._say(phase="running", reason=None, started_at=started, container=name, ports=ports)

    def _check_timeout(self) -> None:
        left = self._time_left()
        if self._verdict is None and left is not None and left <= 0:
            limit = format_seconds(self._record.timeout or 0)
            self._verdict = Ending("timeout", f"it ran past its timeout of {limit}")
            with suppress(StoreError):
                self.save()

    async def _delete_job(self) -> None:
        await self._api.delete(JOB, self.name, "Foreground")  # so the Job lasts as long as its pod
        pod = self._watched.pod
        if pod and not pod["metadata"].get("ownerReferences"):  # someone has orphaned it
            await self._api.delete(POD, pod["metadata"]["name"])
        self._deleted = True
        self._changed.set()

    def _time_left(self) -> float | None:
        if self._record.timeout is None or self.status.started_at is None:
            return None
        return self.status.started_at + 1 + self._record.timeout - time.time()  # Kubernetes rounds down

    def _patience(self) -> float | None:
        """Give the seconds to wait for news before looking anyway, or None to wait for ever."""
        if self.status.phase == "starting" or self._verdict or self._watched.disruption:
            return self._watched.interval
        return self._time_left()

    async def _remove(self) -> None:
        if self._may_exist:
            await self._api.delete(JOB, self.name)
            for name in (self.name, pull_secret_name(self.name)):  # a crash may have left them unowned
                with suppress(Refused):
                    await self._api.delete(SECRET, name)
        if self._around.bookmarks.has(self.name):
            self._around.bookmarks.delete(self.name)
        # Stay until it is seen to go, or news of it that is still on its way would look like a stray.
        while self._watched.job:
            await self._wait(self._watched.interval)
            if self._watched.job:  # someone may have made it again
                await self._api.delete(JOB, self.name)
