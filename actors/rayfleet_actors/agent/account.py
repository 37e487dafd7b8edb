"""What the scheduler is told of one attempt."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rayfleet.protocol.views import Usage
from rayfleet_actors.agent import records
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.supervisor.folders import NodeFolder, attempt_name
from rayfleet_actors.protocol.masking import masked
from rayfleet_actors.protocol.messages import (
    AttemptKey,
    AttemptStatus,
)

_MOST_NOTICES = 20
_LONGEST_REASON = 2000


class Account:
    """An attempt's status and the size of its log. Nothing in it shows a secret."""

    def __init__(self, key: AttemptKey, node: NodeFolder, changed: Callable[["Account", bool], None]) -> None:
        self.key = key
        self.name = attempt_name(*key)
        self.folder = node.attempt(self.name)
        self.status = AttemptStatus(key, "starting")
        self.log_size = 0
        self.job: Job | None = None
        self._changed = changed

    @property
    def keepsake(self) -> str | None:
        return self.job.launch.keepsake if self.job else None

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._changed(self, True)

    def notice(self, text: str) -> None:
        text = self._masked(text)  # it may name the attempt's files
        if text not in self.status.notices:
            self.update(notices=[*self.status.notices, text][-_MOST_NOTICES:])

    def replace_notice(self, old: str | None, new: str | None) -> None:
        if old == new:
            return
        withdrawn = old and self._masked(old)
        self.update(notices=[text for text in self.status.notices if text != withdrawn])
        if new:
            self.notice(new)

    def _masked(self, text: str) -> str:
        return masked(text, self.job.secret_values if self.job else ())

    def _shown(self, reason: str | None) -> str | None:
        return reason and self._masked(reason)[:_LONGEST_REASON]

    def remember_figures(self, peak: Usage) -> None:
        records.save_figures(self.folder, records.Figures(peak, self.status.progress))

    def _on_log(self, size: int) -> None:
        if size > self.log_size:
            self.log_size = size
            self._changed(self, False)
