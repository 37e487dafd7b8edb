"""Samples the node, passes the readings on, and ends attempts that the tracker finds at fault."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from rayfleet.protocol.views import Progress
from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.agent.attempt import Attempt
from rayfleet_actors.agent.inputs.cache import InputCache
from rayfleet_actors.agent.news import merged
from rayfleet_actors.agent.reports import Reports
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.tracker import Container, Reading, Tracker, Verdict, Watch, judge
from rayfleet_actors.protocol.masking import masked
from rayfleet_actors.protocol.messages import AttemptKey, NodeStatus

_OVER = "over its slice: "


class Monitor:
    node: NodeStatus  # from the first sample on

    def __init__(
        self,
        tracker: Tracker,
        supervision: Supervision,
        settings: FleetSettings,
        attempts: dict[AttemptKey, Attempt],
        reports: Reports,
        children: Callable[[], Awaitable[dict[str, list[Container]]]],
        inputs: InputCache,
    ) -> None:
        self._tracker = tracker
        self._settings = settings
        self._attempts = attempts
        self._reports = reports
        self._children = children
        self._inputs = inputs
        self._supervision = supervision
        self._verdict = Verdict()
        self._spot_notice: str | None = None
        self._progressed: set[Attempt] = set()

    def set_spot_notice(self, notice: str) -> None:
        self._spot_notice = notice
        self._publish(self.node)

    def _publish(self, node: NodeStatus) -> None:
        problem = node.problem or self._supervision.problem
        self.node = replace(
            node,
            spot_notice=self._spot_notice,
            problem=problem,
            cached=self._inputs.cached(),
            data_room_mib=self._inputs.room_mib,
        )
        self._reports.node_changed(self.node)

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
        sample = await asyncio.to_thread(self._tracker.sample, watches)
        self._publish(sample.node)
        self._verdict = judge(self._verdict, watches, sample.attempts, self._settings, now=time.monotonic())
        progressed = self._progressed
        self._progressed = set()
        for key, reading in sample.attempts.items():
            attempt = self._attempts.get(key)
            if not (attempt and attempt.running):
                continue
            if reading.peak != attempt.status.peak or attempt in progressed:
                attempt.remember_figures(reading.peak)
            attempt.update(usage=reading.usage, peak=reading.peak, used_by_card=reading.used_by_card)
            self._enforce(attempt, reading)

    def _enforce(self, attempt: Attempt, reading: Reading) -> None:
        if reading.gpu_lost:
            attempt.end("gpu_lost", reading.gpu_lost)
        elif reason := self._verdict.stop.get(attempt.key):
            attempt.end("overrun", reason)
        elif reason := self._verdict.warn.get(attempt.key):
            warned = any(text.startswith(_OVER) for text in attempt.status.notices)
            if not warned:
                attempt.notice(_OVER + reason)


def _watch_of(attempt: Attempt, children: dict[str, list[Container]]) -> Watch:
    job = attempt.job
    running = attempt.running
    assert job and running
    own = [running.container] if running.container else []
    containers = own + children.get(job.known_as, [])
    return Watch(
        attempt.key, job.launch.slices, running.tag, containers, job.launch.whole_cards, attempt.status.peak
    )
