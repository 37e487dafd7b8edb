"""Keeps track of which processes belong to the node's leases, also once those have ended."""

import logging
import signal
import threading
from functools import lru_cache

from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.leases import members
from rayfleet_actors.agent.leases.register import MOST_ENDED, Register
from rayfleet_actors.agent.supervisor.family import signal_all
from rayfleet_actors.agent.supervisor.folders import attempt_name
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.tracker import Tracker

_log = logging.getLogger(__name__)


class Keeper:
    def __init__(self, node_id: str, supervision: Supervision, tracker: Tracker) -> None:
        self.register = Register(supervision.folder)
        self._supervision = supervision
        self._tracker = tracker
        self._claims = members.Claims(node_id)
        self._live: dict[str, Job] = {}  # by id
        self._scanning = threading.Lock()
        self.tag_of = lru_cache(2 * MOST_ENDED)(self._tag_of)  # each look asks for those of all ended leases

    def _tag_of(self, id: str) -> int:
        return self._supervision.tag_of(attempt_name(id, 1))  # a lease has one attempt

    def add(self, job: Job) -> None:
        self._live[job.launch.key.action] = job

    def drop(self, id: str) -> None:
        self._live.pop(id, None)

    async def look(self) -> None:
        """Take in new processes, and kill those that come back to a card after their lease has ended."""
        if live := list(self._live.values()):
            await on_own_thread(lambda _: self.families(live))
        if self.register.ended and (pids := self._listed_on_cards()):
            late = await on_own_thread(lambda _: self._whose(pids))
            self._kill_late(late)

    def families(self, leases: list[Job]) -> dict[int, list[int]]:
        """Take in the new processes of these leases, and list all attempts' processes by tag. Blocks."""
        jobs = {job.launch.key.action: job for job in leases}
        with self._scanning:
            claims = self._claims.scan()
            families = self._supervision.families.scan()
            taken = set().union(*families.values())
            new = {pid: id for pid, id in claims.items() if id in jobs and pid not in taken}
            for pid, id in new.items():
                members.enlist(pid, self.tag_of(id), jobs[id].facts.get("cgroup"), taken)
            return self._supervision.families.scan() if new else families

    def holding_a_card(self, pids: list[int]) -> set[int]:
        """Select the processes that have memory on a card, or can take some without starting CUDA anew."""
        return self._listed_on_cards().intersection(pids) | members.with_cuda_open(pids)

    def _listed_on_cards(self) -> set[int]:
        return {pid for card in self._tracker.cards() for pid in card.reading.processes or ()}

    def _whose(self, pids: set[int]) -> dict[int, int]:
        """Give the tag that each of these processes bears, or would if it had been taken in. Blocks."""
        borne = {pid: tag for tag, family in self._supervision.families.scan().items() for pid in family}
        claimed = {pid: self.tag_of(id) for pid in pids - borne.keys() if (id := self._claims.of(pid))}
        return claimed | {pid: borne[pid] for pid in pids & borne.keys()}

    def _kill_late(self, tags: dict[int, int]) -> None:
        """Ray starts a killed task or actor again, with the same options. Its slice is another's by now."""
        ended = {self.tag_of(id): id for id in self.register.ended if id not in self._live}
        for pid, tag in tags.items():
            if tag in ended:
                _log.warning("Killing process %s, which uses a card after its lease %s", pid, ended[tag])
                signal_all([pid], signal.SIGKILL)
