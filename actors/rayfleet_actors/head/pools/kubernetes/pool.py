"""Kubernetes as the scheduler sees it: one more agent, whose attempts are Jobs."""

import asyncio
import logging
import time

from rayfleet.errors import Conflict, FleetError
from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet_actors.head.pools.kubernetes.api import JOB, POD, Api, Object
from rayfleet_actors.head.pools.kubernetes.attempt import JobAttempt, Surroundings
from rayfleet_actors.head.pools.kubernetes.bookmarks import Bookmarks
from rayfleet_actors.head.pools.kubernetes.jobs import job_name, record_of
from rayfleet_actors.head.pools.kubernetes.mirror import Mirror
from rayfleet_actors.head.pools.kubernetes.ownership import JOB_LABEL, Owner, labels_of
from rayfleet_actors.head.pools.kubernetes.streams import NoTerminals, Streams
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.stored import Unreadable
from rayfleet_actors.protocol.messages import (
    CHUNK_BYTES,
    AttemptKey,
    AttemptStatus,
    Launch,
    LogChunk,
    NodeStatus,
    Orders,
    Report,
    StaleSession,
    StreamData,
    StreamTarget,
)
from rayfleet_actors.waiting import happened

_FIRST_ANSWER_SECONDS = 10
_SAVE_SECONDS = 1

logger = logging.getLogger(__name__)


class Pool(NoTerminals):
    def __init__(self, runtime: Runtime, api: Api, owner: Owner, settings: KubernetesSettings) -> None:
        self._runtime = runtime
        self._store = runtime.scheduler.store
        self._around = Surroundings(
            api,
            owner,
            settings,
            runtime.config.settings.gpu_limit,
            runtime.config.settings.lost_node_timeout,
            Bookmarks(self._store.shelf("kubernetes-attempts")),
            self.problem,
            runtime.scheduler.logs.size,
            self._secrets_of,
            self._note_news,
        )
        selector = f"{owner.selector},{JOB_LABEL}"
        self._mirrors = [
            Mirror(api, JOB, selector, self._see_job, self._see_health),
            Mirror(api, POD, selector, self._see_pod, self._see_health),
        ]
        self._streams = Streams(api, runtime.spawn)
        self._attempts: dict[str, JobAttempt] = {}  # by the Job's name, as are the next two
        self._nameless: dict[str, Object] = {}  # Jobs whose record does not say which attempt they are
        self._pods: dict[str, Object] = {}
        self._session: str | None = None
        self._blind = False  # this session began before the Jobs could be listed
        self._reported_health: NodeStatus | None = None
        self._news: dict[JobAttempt, None] = {}  # an ordered set
        self._in_last_report: list[JobAttempt] = []
        self._unsaved: set[JobAttempt] = set()
        self._saved_at = 0.0
        self._wake = asyncio.Event()
        self._has_answer = asyncio.Event()

    async def run(self) -> None:
        await asyncio.gather(*(mirror.run() for mirror in self._mirrors))

    def problem(self) -> str | None:
        return next((mirror.problem for mirror in self._mirrors if mirror.problem), None)

    def _secrets_of(self, key: AttemptKey) -> list[str]:
        try:
            spec = self._runtime.scheduler.action(key.action)["spec"]
        except FleetError:  # a stray, whose log is not kept
            return []
        return self._runtime.secrets.readable(spec.get("secrets", {}).values())

    @property
    def _has_listed(self) -> bool:
        return all(mirror.has_listed for mirror in self._mirrors)

    # What Kubernetes says.

    def _see_job(self, job: Object, gone: bool) -> None:
        name = job["metadata"]["name"]
        if attempt := self._attempts.get(name):
            attempt.see_job(job, gone)
        elif gone:
            self._nameless.pop(name, None)
        elif key := self._key_of(job):
            self._nameless.pop(name, None)
            self._add(key).see_job(job, gone)
            self._end_session()  # only on attaching does the scheduler judge what it did not order
        else:
            self._nameless[name] = job

    def _key_of(self, job: Object) -> AttemptKey | None:
        try:
            record = record_of(job, self._around.owner)
        except Unreadable as error:
            if job["metadata"]["name"] not in self._nameless:
                logger.error("%s", error)
            return None
        return record.key if record else None

    def _see_pod(self, pod: Object, gone: bool) -> None:
        name = labels_of(pod).get(JOB_LABEL, "")
        self._pods[name] = pod
        if gone:
            del self._pods[name]
        if attempt := self._attempts.get(name):
            attempt.see_pod(pod, gone)

    def _see_health(self) -> None:
        if self._has_listed or self.problem():
            self._has_answer.set()
        if self._blind and self._has_listed:
            self._end_session()
        if self.problem() is None:
            for attempt in self._attempts.values():
                attempt.nudge()
        self._wake.set()

    def _add(self, key: AttemptKey, launch: Launch | None = None) -> JobAttempt:
        attempt = JobAttempt(self._around, key, launch)
        self._attempts[attempt.name] = attempt
        if job := self._nameless.pop(attempt.name, None):
            attempt.see_job(job, gone=False)
        if pod := self._pods.get(attempt.name):
            attempt.see_pod(pod, gone=False)
        self._runtime.spawn(self._run(attempt))
        return attempt

    async def _run(self, attempt: JobAttempt) -> None:
        try:
            await attempt.run()
        finally:
            del self._attempts[attempt.name]  # at once, so that no news of a Job goes to a finished attempt

    def _find(self, key: AttemptKey) -> JobAttempt | None:
        return self._attempts.get(job_name(self._around.owner, key))

    def _note_news(self, attempt: JobAttempt) -> None:
        self._news[attempt] = None
        self._wake.set()

    def _end_session(self) -> None:
        self._session = None
        self._wake.set()

    # What the scheduler asks.

    async def attach(self, session: str, log_offsets: dict[AttemptKey, int]) -> Report:
        await happened(self._has_answer, _FIRST_ANSWER_SECONDS)
        self._session = session
        self._blind = not self._has_listed
        self._reported_health = None
        unknown = [key for key in log_offsets if self._find(key) is None]
        if not self._blind:
            self._recall(unknown)
        known = [attempt for attempt in self._attempts.values() if not attempt.forgotten.is_set()]
        for attempt in known:
            attempt.log.rewind()
        self._news = dict.fromkeys(known)
        report = self._report()
        if self._blind:  # left out, they would be taken for lost and run a second time
            report.attempts.extend(AttemptStatus(key, "starting", reason=self.problem()) for key in unknown)
        return report

    def _recall(self, unknown: list[AttemptKey]) -> None:
        """Take up those that have left a bookmark or a Job. They have run, so must not be launched again."""
        bookmarks = self._around.bookmarks
        bookmarked = set(bookmarks.jobs())
        for key in unknown:
            name = job_name(self._around.owner, key)
            if name in bookmarked or name in self._nameless:
                self._add(key)
        for name in bookmarked - self._attempts.keys():
            bookmarks.delete(name)

    async def apply(self, session: str, orders: Orders) -> None:
        self._check(session)
        for launch in orders.launch:
            if found := self._find(launch.key):
                self._note_news(found)  # a restored head may have taken its last report for a stray's
            else:
                self._add(launch.key, launch)
        for key in orders.stop:
            attempt = self._find(key) or self._add(key)
            attempt.stop()
        for key in orders.forget:
            if found := self._find(key):
                found.forgotten.set()

    async def poll(self, session: str, wait: float) -> Report:
        self._check(session)
        self._confirm()
        self._wake.clear()
        if self._news or self._reported_health != self._health():
            await asyncio.sleep(0)
        else:
            await happened(self._wake, _SAVE_SECONDS if self._unsaved else wait)
        self._check(session)
        return self._report()

    def _check(self, session: str) -> None:
        if session != self._session:
            raise StaleSession("The Kubernetes pool has listed its Jobs anew.")

    def _confirm(self) -> None:
        """Note that the last report is stored, which a new poll implies, and now and then save bookmarks."""
        for attempt in self._in_last_report:
            attempt.log.confirm()
            self._unsaved.add(attempt)
        self._in_last_report = []
        if self._unsaved and time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            with self._store.transaction():
                for attempt in self._unsaved:
                    if not attempt.forgotten.is_set():
                        attempt.save()
            self._unsaved = set()
            self._saved_at = time.monotonic()

    def _health(self) -> NodeStatus:
        problem = self.problem()
        if problem is None and not self._has_listed:
            problem = "Kubernetes has not answered yet"
        return NodeStatus(0, 0, [], problem=problem)

    def _health_if_changed(self) -> NodeStatus | None:
        health = self._health()
        if health == self._reported_health:
            return None
        self._reported_health = health
        return health

    def _report(self) -> Report:
        statuses = []
        logs: list[LogChunk] = []
        room = CHUNK_BYTES
        self._in_last_report = []
        for attempt in self._news:
            if chunks := attempt.log.take(room):
                logs += chunks
                room -= sum(len(chunk.data) for chunk in chunks)
                self._in_last_report.append(attempt)
            statuses.append(attempt.report())
        behind = [attempt for attempt in self._news if not attempt.log.all_sent]
        # Those whose log got no room this time go first the next.
        behind.sort(key=lambda attempt: attempt in self._in_last_report)
        self._news = dict.fromkeys(behind)
        return Report(statuses, logs, self._health_if_changed())

    async def open_stream(self, key: AttemptKey, target: StreamTarget) -> str:
        attempt = self._find(key)
        pod = attempt.running_pod if attempt else None
        if pod is None:
            raise Conflict(f"Action {key.action} has no running pod.")
        return await self._streams.open(pod, target)

    async def write_stream(self, stream: str, data: bytes) -> None:
        await self._streams.write(stream, data)

    async def read_stream(self, stream: str, wait: float) -> StreamData:
        return await self._streams.read(stream, wait)

    async def close_stream(self, stream: str) -> None:
        self._streams.close(stream)
