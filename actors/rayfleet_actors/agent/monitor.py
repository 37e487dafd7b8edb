"""Samples the node, passes the readings on, and ends attempts that the tracker finds at fault."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from rayfleet.protocol.views import Progress
from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.agent.attempt import Attempt
from rayfleet_actors.agent.progress import merged
from rayfleet_actors.agent.reports import Reports
from rayfleet_actors.agent.supervisor.logs import masked
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.tracker import Container, Tracker, Verdict, Watch, judge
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
    ) -> None:
        self._tracker, self._settings, self._attempts = tracker, settings, attempts
        self._reports, self._children = reports, children
        self._supervision = supervision
        self._verdict = Verdict()
        self._spot_notice: str | None = None
        self._progressed: set[Attempt] = set()

    def set_spot_notice(self, notice: str) -> None:
        self._spot_notice = notice
        self._publish(self.node)

    def _publish(self, node: NodeStatus) -> None:
        problem = node.problem or self._supervision.problem
        self.node = replace(node, spot_notice=self._spot_notice, problem=problem)
        self._reports.node_changed(self.node)

    def accept_progress(self, name: str, news: Progress) -> bool:
        """It travels with the next sample, so reporting at every step costs the scheduler nothing."""
        for attempt in self._attempts.values():
            if (job := attempt.job) and job.known_as == name and attempt.status.phase != "ended":
                if message := news.get("message"):
                    news["message"] = masked(message, job.secret_values)
                attempt.status = replace(attempt.status, progress=merged(attempt.status.progress, news))
                self._progressed.add(attempt)
                return True
        return False

    async def sample(self) -> None:
        children = await self._children() if self._attempts else {}
        watches = [
            Watch(
                key,
                attempt.job.launch.slices,
                running.pid,
                [*filter(None, [running.container]), *children.get(attempt.job.known_as, ())],
                attempt.job.launch.whole_cards,
                peak=attempt.status.peak,
            )
            for key, attempt in self._attempts.items()
            if attempt.job and (running := attempt.running)
        ]
        sample = await asyncio.to_thread(self._tracker.sample, watches)
        self._publish(sample.node)
        verdict = judge(self._verdict, watches, sample.attempts, self._settings, now=time.monotonic())
        self._verdict, progressed, self._progressed = verdict, self._progressed, set()
        for key, reading in sample.attempts.items():
            if not ((attempt := self._attempts.get(key)) and attempt.running):
                continue
            if reading.peak != attempt.status.peak or attempt in progressed:
                attempt.remember_figures(reading.peak)
            attempt.update(usage=reading.usage, peak=reading.peak, used_by_card=reading.used_by_card)
            if reading.gpu_lost:
                attempt.end("gpu_lost", reading.gpu_lost)
            elif key in verdict.stop:
                attempt.end("overrun", verdict.stop[key])
            elif key in verdict.warn and not any(text.startswith(_OVER) for text in attempt.status.notices):
                attempt.notice(_OVER + verdict.warn[key])
