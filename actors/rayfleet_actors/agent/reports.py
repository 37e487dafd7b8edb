"""What the scheduler has not been told yet."""

import asyncio
import time
from dataclasses import replace

from rayfleet_actors.agent.account import Account
from rayfleet_actors.agent.supervisor.logs import read_log
from rayfleet_actors.protocol.messages import (
    CHUNK_BYTES,
    KNOWN_EARLY,
    AttemptKey,
    LogChunk,
    NodeStatus,
    Report,
    StaleSession,
    Survey,
)
from rayfleet_actors.waiting import happened

_SMALLEST_SHARE = 2**16
# A report that tells of a live attempt waits this long for its end. So a burst of short actions costs the
# head one write, and not two for each.
_UNHURRIED_SECONDS = 0.02
_LONGEST_SILENCE = 10.0  # samples make a scheduler that is there poll every second


class Reports:
    def __init__(self) -> None:
        self._session: str | None = None
        self._statuses: dict[AttemptKey, Account] = {}
        self._logs: dict[AttemptKey, Account] = {}
        self._unended: set[AttemptKey] = set()  # of the attempts with news
        self._offsets: dict[AttemptKey, int] = {}
        self._node: NodeStatus | None = None
        self._survey: Survey | None = None
        self._told_survey: Survey | None = None
        self._news = asyncio.Event()
        self._reminder: asyncio.TimerHandle | None = None
        self._heard_since = 0.0
        self._heard_at = float("-inf")

    def heard_for(self) -> float:
        """Say for how long the scheduler has been listening without a break."""
        now = time.monotonic()
        return now - self._heard_since if now - self._heard_at < _LONGEST_SILENCE else 0

    def check(self, session: str) -> None:
        if session != self._session:
            raise StaleSession("The agent has restarted or has a newer session; attach again.")

    def begin(self, session: str | None, log_offsets: dict[AttemptKey, int]) -> None:
        self._session = session
        self._heard_since = time.monotonic()
        self._offsets = dict(log_offsets)
        self._told_survey = None
        self._news.set()  # a poll of the older session must leave
        self._news = asyncio.Event()

    def changed(self, attempt: Account, status: bool = True) -> None:
        if status:
            self._statuses[attempt.key] = attempt
        if attempt.log_size > self._offsets.get(attempt.key, 0):
            self._logs[attempt.key] = attempt
        if attempt.status.phase == "ended":
            self._unended.discard(attempt.key)
        elif status:
            self._unended.add(attempt.key)
        if attempt.key in self._logs or not self._unended:
            self._news.set()
        elif self._reminder is None:
            self._reminder = asyncio.get_running_loop().call_later(_UNHURRIED_SECONDS, self._remind)

    def _remind(self) -> None:
        self._reminder = None
        if self._statuses:
            self._news.set()

    def node_changed(self, status: NodeStatus) -> None:
        self._node = status
        self._news.set()

    def surveyed(self, survey: Survey) -> None:
        """Let it travel with the next report, unless it tells nothing new."""
        if survey != self._survey:
            self._survey = survey

    def forget(self, key: AttemptKey) -> None:
        for table in (self._statuses, self._logs, self._offsets):
            table.pop(key, None)

    async def wait(self, session: str, seconds: float) -> Report:
        self.check(session)
        if not self._news.is_set():
            await happened(self._news, seconds)
            self.check(session)
        return self.take()

    def take(self) -> Report:
        """Return the news, and forget it. An attempt's end, or its keeping, waits for all of its log."""
        if not self.heard_for():
            self._heard_since = time.monotonic()
        self._heard_at = time.monotonic()
        chunks = self._take_logs()
        statuses = []
        for key, attempt in list(self._statuses.items()):
            status = attempt.status
            if status.phase == "ended" and key in self._logs:
                outcome = status.outcome if status.outcome in KNOWN_EARLY else None
                status = replace(status, phase="running", outcome=outcome, exit_code=None, ended_at=None)
            elif status.kept_until and key in self._logs:
                status = replace(status, kept_until=None)
            else:
                del self._statuses[key]
            statuses.append(status)
        self._unended.clear()
        node = self._node
        self._node = None
        survey = None if self._survey is self._told_survey else self._survey
        self._told_survey = self._survey
        if not self._logs:
            self._news.clear()
        return Report(statuses, chunks, node, survey)

    def _take_logs(self) -> list[LogChunk]:
        chunks = []
        room = CHUNK_BYTES
        share = max(_SMALLEST_SHARE, CHUNK_BYTES // max(1, len(self._logs)))
        for key, attempt in list(self._logs.items()):
            if room <= 0:
                break
            del self._logs[key]
            offset = self._offsets.get(key, 0)
            offset, data = read_log(attempt.folder, offset, min(share, room, attempt.log_size - offset))
            if data:
                chunks.append(LogChunk(key, offset, data))
                room -= len(data)
                self._offsets[key] = offset + len(data)
                if self._offsets[key] < attempt.log_size:
                    self._logs[key] = attempt  # to the back, so that a loud one cannot starve the others
        return chunks
