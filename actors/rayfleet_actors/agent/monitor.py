"""Samples the node, passes the readings on, and ends attempts that the tracker finds at fault."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from rayfleet.protocol.views import Progress
from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.agent.attempt import Attempt
from rayfleet_actors.agent.fitness import Fitness
from rayfleet_actors.agent.guards import StalledStarts
from rayfleet_actors.agent.inputs.cache import InputCache
from rayfleet_actors.agent.launchers.environments.node_environments import Environments
from rayfleet_actors.agent.limiter.limiter import Limiter
from rayfleet_actors.agent.news import merged
from rayfleet_actors.agent.reports import Reports
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.tracker import Container, Reading, Sample, Tracker, Verdict, Watch, judge, memory
from rayfleet_actors.protocol.masking import masked
from rayfleet_actors.protocol.messages import AttemptKey, NodeStatus

_OVER = "over its slice: "
_OVER_MEMORY = "over its memory: "
HUNG_SECONDS = 60.0


class Monitor:
    node: NodeStatus  # this and the next, from the first sample on
    _measured: NodeStatus

    def __init__(
        self,
        tracker: Tracker,
        limiter: Limiter,
        supervision: Supervision,
        settings: FleetSettings,
        attempts: dict[AttemptKey, Attempt],
        reports: Reports,
        children: Callable[[], Awaitable[dict[str, list[Container]]]],
        inputs: InputCache,
        environments: Environments,
        fitness: Fitness,
    ) -> None:
        self._tracker = tracker
        self._limiter = limiter
        self._settings = settings
        self._attempts = attempts
        self._reports = reports
        self._children = children
        self._inputs = inputs
        self._environments = environments
        self._supervision = supervision
        self._fitness = fitness
        self._starts = StalledStarts(reports.heard_for)
        self._verdict = Verdict()
        self._evicted: Attempt | None = None  # the last that was stopped for lack of memory
        self._sampling_since: float | None = None
        self._spot_notice: str | None = None
        self._progressed: set[Attempt] = set()

    def set_spot_notice(self, notice: str) -> None:
        self._spot_notice = notice
        self.publish()

    def publish(self) -> None:
        problem = self._measured.problem or self._fitness.problem or self._supervision.problem
        if self._sampling_since and time.monotonic() - self._sampling_since >= HUNG_SECONDS:
            problem = "it cannot be measured, as its driver or a disk does not answer"
        self.node = replace(
            self._measured,
            spot_notice=self._spot_notice,
            problem=problem,
            fault=self._supervision.faults.fault,
            cached=[*self._inputs.cached(), *self._environments.names()],
            is_sharing=self._environments.sharing.is_uploading,
            data_room_mib=self._inputs.room_mib,
        )
        self._reports.node_changed(self.node)

    async def check(self) -> None:
        """Look for what no sample shows. This goes on even while a sample hangs."""
        self._starts.look(list(self._attempts.values()), time.monotonic())
        await self._fitness.check()
        self.publish()

    def accept_progress(self, name: str, news: Progress) -> bool:
        """Note a live attempt's progress. It travels with the next sample, so reporting costs little."""
        for attempt in self._attempts.values():
            job = attempt.job
            if job and job.known_as == name and attempt.status.phase != "ended":
                if message := news.get("message"):
                    news["message"] = masked(message, job.secret_values)
                attempt.status = replace(attempt.status, progress=merged(attempt.status.progress, news))
                self._progressed.add(attempt)
                return True
        return False

    async def sample(self) -> None:
        children = await self._children() if self._attempts else {}
        watches = [_watch_of(attempt, children) for attempt in self._attempts.values() if attempt.running]
        sampled = {key: attempt.running for key, attempt in self._attempts.items()}
        self._announce_sample()
        self._sampling_since = time.monotonic()
        try:
            sample = await asyncio.to_thread(self._tracker.sample, watches)
        finally:
            self._sampling_since = None
        self._measured = sample.node
        self.publish()
        self._free_memory(watches, sample)
        self._judge(watches, sample)
        progressed = self._progressed
        self._progressed = set()
        for key, reading in sample.attempts.items():
            attempt = self._attempts.get(key)
            # One that has failed meanwhile, and is kept, must not be judged by what it held before.
            if not (attempt and attempt.job and attempt.running and attempt.running is sampled.get(key)):
                continue
            if reading.peak != attempt.status.peak or attempt in progressed:
                attempt.remember_figures(reading.peak)
            attempt.update(usage=reading.usage, peak=reading.peak, used_by_card=reading.used_by_card)
            self._limiter.settle(attempt.job, reading.used_by_card)
            attempt.note_limit()
            self._enforce(attempt, reading)

    def _announce_sample(self) -> None:
        for attempt in self._attempts.values():
            if attempt.job and attempt.running:
                self._limiter.begin_sample(attempt.job)

    def _judge(self, watches: list[Watch], sample: Sample) -> None:
        hard = {key for key, each in self._attempts.items() if each.status.gpu_limit in ("driver", "preload")}
        self._verdict = judge(
            self._verdict, watches, sample.attempts, self._settings, now=time.monotonic(), hard_limited=hard
        )

    def _enforce(self, attempt: Attempt, reading: Reading) -> None:
        if reading.gpu_lost:
            attempt.end("gpu_lost", reading.gpu_lost)
        elif reason := self._verdict.stop.get(attempt.key):
            attempt.end("overrun", reason)
        elif reason := self._verdict.warn.get(attempt.key):
            _notice_once(attempt, _OVER, reason)
        reserved = _reserved_mib(attempt)
        if reading.held_mib and memory.is_far_over(reading.held_mib, reserved):
            excess = memory.described(reading.held_mib, reserved)
            _notice_once(attempt, _OVER_MEMORY, f"{excess}, or it goes first if the node runs short")

    def _free_memory(self, watches: list[Watch], sample: Sample) -> None:
        """Stop one attempt at a time, as what it frees may be enough."""
        if self._evicted and self._evicted.running and not self._evicted.command_has_ended:
            return
        held = {key: reading.held_mib or 0 for key, reading in sample.attempts.items()}
        if choice := memory.furthest_over(watches, held, sample.shortfall_mib):
            key, reason = choice
            self._evicted = self._attempts.get(key)
            if self._evicted:
                self._evicted.end("out_of_memory", reason)


def _notice_once(attempt: Attempt, subject: str, text: str) -> None:
    if not any(notice.startswith(subject) for notice in attempt.status.notices):
        attempt.notice(subject + text)


def _reserved_mib(attempt: Attempt) -> int:
    assert attempt.job
    return attempt.job.launch.spec.memory or 0


def _watch_of(attempt: Attempt, children: dict[str, list[Container]]) -> Watch:
    job = attempt.job
    running = attempt.running
    assert job and running
    own = [running.container] if running.container else []
    containers = own + children.get(job.known_as, [])
    return Watch(
        attempt.key,
        job.launch.slices,
        running.tag,
        containers,
        job.launch.whole_cards,
        attempt.status.peak,
        _reserved_mib(attempt),
        job.launch.lease,
    )
