"""Kubernetes as the scheduler sees it: one more agent, whose attempts are Jobs."""

import asyncio
import time

from rayfleet.errors import Conflict
from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet_actors.head.pools.kubernetes.api import JOB, POD, Api, Object
from rayfleet_actors.head.pools.kubernetes.attempt import JobAttempt, Surroundings
from rayfleet_actors.head.pools.kubernetes.jobs import job_name, record_of
from rayfleet_actors.head.pools.kubernetes.mirror import Mirror
from rayfleet_actors.head.pools.kubernetes.ownership import JOB_LABEL, Owner, labels_of
from rayfleet_actors.head.pools.kubernetes.streams import Streams
from rayfleet_actors.head.runtime import Runtime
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


class Pool:
    def __init__(self, runtime: Runtime, api: Api, owner: Owner, settings: KubernetesSettings) -> None:
        self._runtime, self._store = runtime, runtime.scheduler.store
        self._around = Surroundings(
            api,
            owner,
            settings,
            runtime.config.settings.lost_node_timeout,
            self._store.shelf("kubernetes-attempts"),
            self.problem,
            runtime.scheduler.logs.size,
            self._note_news,
        )
        selector = f"{owner.selector},{JOB_LABEL}"
        self._mirrors = [
            Mirror(api, kind, selector, see, self._see_health)
            for kind, see in ((JOB, self._see_job), (POD, self._see_pod))
        ]
        self._streams = Streams(api, runtime.spawn)
        self._attempts: dict[str, JobAttempt] = {}  # by the Job's name, as are the pods
        self._pods: dict[str, Object] = {}
        self._session: str | None = None
        self._blind = False  # this session began before the Jobs could be listed
        self._told: NodeStatus | None = None
        self._news: dict[JobAttempt, None] = {}
        self._in_last_report: list[JobAttempt] = []
        self._unsaved: set[JobAttempt] = set()
        self._saved_at = 0.0
        self._wake, self._has_answer = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        await asyncio.gather(*(mirror.run() for mirror in self._mirrors))

    def problem(self) -> str | None:
        return next((mirror.problem for mirror in self._mirrors if mirror.problem), None)

    @property
    def _has_listed(self) -> bool:
        return all(mirror.has_listed for mirror in self._mirrors)

    # What Kubernetes says.

    def _see_job(self, job: Object, gone: bool) -> None:
        attempt = self._attempts.get(job["metadata"]["name"])
        if attempt is None and not gone and (record := record_of(job, self._around.owner)):
            attempt = self._add(record.key)
            self._end_session()  # only on attaching does the scheduler judge what it did not order
        if attempt:
            attempt.see_job(job, gone)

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
        if pod := self._pods.get(attempt.name):
            attempt.see_pod(pod, gone=False)
        self._runtime.spawn(attempt.run()).add_done_callback(lambda _: self._attempts.pop(attempt.name))
        return attempt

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
        self._session, self._blind, self._told = session, not self._has_listed, None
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

    def _recall(self, without_job: list[AttemptKey]) -> None:
        """Those that have left a record have run, so they get an ending rather than a second launch."""
        keys = {job_name(self._around.owner, key): key for key in without_job}
        for name, _ in self._around.shelf.items():
            if name in keys:
                self._add(keys[name])
            elif name not in self._attempts:
                self._around.shelf.delete(name)

    async def apply(self, session: str, orders: Orders) -> None:
        self._check(session)
        for launch in orders.launch:
            if self._find(launch.key) is None:
                self._add(launch.key, launch)
        for key in orders.stop:
            (self._find(key) or self._add(key)).stop()
        for attempt in filter(None, map(self._find, orders.forget)):
            attempt.forgotten.set()

    async def poll(self, session: str, wait: float) -> Report:
        self._check(session)
        self._confirm()
        self._wake.clear()
        if self._news or self._told != self._health():
            await asyncio.sleep(0)
        else:
            await happened(self._wake, _SAVE_SECONDS if self._unsaved else wait)
        self._check(session)
        return self._report()

    def _check(self, session: str) -> None:
        if session != self._session:
            raise StaleSession("The Kubernetes pool has listed its Jobs anew.")

    def _confirm(self) -> None:
        """To be polled again means that the last report is stored."""
        for attempt in self._in_last_report:
            attempt.log.confirm()
            self._unsaved.add(attempt)
        self._in_last_report = []
        if self._unsaved and time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            with self._store.transaction():
                for attempt in self._unsaved:
                    if not attempt.forgotten.is_set():
                        attempt.save()
            self._unsaved, self._saved_at = set(), time.monotonic()

    def _health(self) -> NodeStatus:
        problem = self.problem() or (None if self._has_listed else "Kubernetes has not answered yet")
        return NodeStatus(0, 0, [], problem=problem)

    def _report(self) -> Report:
        statuses, logs, room = [], list[LogChunk](), CHUNK_BYTES
        news, self._news, self._in_last_report = self._news, {}, []
        for attempt in news:
            if chunks := attempt.log.take(room):
                logs += chunks
                room -= sum(len(chunk.data) for chunk in chunks)
                self._in_last_report.append(attempt)
            statuses.append(attempt.report())
        behind = [attempt for attempt in news if not attempt.log.all_sent]
        self._news = dict.fromkeys(sorted(behind, key=self._in_last_report.__contains__))
        health, self._told = None if self._told == self._health() else self._health(), self._health()
        return Report(statuses, logs, health)

    async def open_stream(self, key: AttemptKey, target: StreamTarget) -> str:
        attempt = self._find(key)
        if attempt is None or attempt.pod is None or attempt.status.phase != "running":
            raise Conflict(f"Action {key.action} has no running pod.")
        return await self._streams.open(attempt.pod["metadata"]["name"], target)

    async def write_stream(self, stream: str, data: bytes) -> None:
        await self._streams.write(stream, data)

    async def read_stream(self, stream: str, wait: float) -> StreamData:
        return await self._streams.read(stream, wait)

    async def close_stream(self, stream: str) -> None:
        self._streams.close(stream)
