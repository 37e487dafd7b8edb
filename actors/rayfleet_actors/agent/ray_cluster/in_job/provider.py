"""The NodeProvider of the action's own autoscaler. Its nodes are the workers that the scheduler runs."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

from . import agent_line, settings
from ._ray import Cluster, NodeProvider
from .demand import unmeetable
from .roster import Roster

_HEAD_TAGS = {"ray-node-type": "head", "ray-user-node-type": settings.HEAD_NAME}
_MOST_WARNINGS = 20
_SILENCE_SECONDS = 60  # longer than a restart of the agent or the scheduler takes


class Workers(NodeProvider):  # type: ignore[misc]
    """The autoscaler lists the nodes once a second, and launches and ends them from other threads."""

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._own = settings.load()
        assert self._own.head
        self._head = self._own.head
        self._cluster = Cluster(self._own.address)
        self._roster = Roster(self._head.least_workers, self._head.idle_timeout, self._say)
        self._lock = threading.Lock()
        self._listed: dict[str, dict[str, str]] = {}
        self._warnings: set[str] = set()
        self._answered_at = time.monotonic()
        self._is_settled = True  # the scheduler knows of no worker, and none is wanted

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        demand = self._cluster.demand()
        for warning in unmeetable(demand, self._own.resources, self._head.worker, self._head.most_workers):
            self._warn(warning)
        with self._lock:
            self._roster.see(demand, time.monotonic())
            self._tell_the_scheduler()
            workers = {name: worker.tags for name, worker in self._roster.workers.items()}
        self._listed = {settings.HEAD_NAME: _HEAD_TAGS, **workers}
        return list(self._listed)

    def node_tags(self, node_id: str) -> dict[str, str]:
        return self._listed[node_id]

    def is_running(self, node_id: str) -> bool:
        return True

    def create_node(self, node_config: dict[str, Any], tags: dict[str, str], count: int) -> None:
        apart = self._needs_different_cards()
        with self._lock:
            self._roster.add(count, apart, tags, time.monotonic())
            self._tell_the_scheduler()

    def terminate_node(self, node_id: str) -> None:
        with self._lock:
            self._roster.remove(node_id)

    def _needs_different_cards(self) -> bool:
        if not self._head.worker["GPU"]:
            return False
        if self._head.share_cards is not None:
            return not self._head.share_cards
        demand = self._cluster.demand()
        return demand.has_group_of_gpus or (demand.requested_gpus > 1 and self._cluster.runs_train())

    def _tell_the_scheduler(self) -> None:
        """State the whole wish. If nobody answers, all stays as it is until the next time."""
        wish = self._roster.wish()
        if self._is_settled and not wish:
            self._answered_at = time.monotonic()
            return
        self._is_settled = False
        try:
            statuses = agent_line.ask("/ray/workers", wish)
        except agent_line.NoAnswer as error:
            if time.monotonic() - self._answered_at > _SILENCE_SECONDS:
                self._warn(f"Workers cannot come or go for now: {error}")
            return
        self._answered_at = time.monotonic()
        self._is_settled = not wish
        self._roster.hear(statuses, self._answered_at)

    def _warn(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(text)
            self._say(text)

    def _say(self, text: str) -> None:
        with suppress(OSError), open(self._own.messages, "a", encoding="utf-8") as messages:
            messages.write(f"{text}\n")
